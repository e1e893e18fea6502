# Three copies of a short script:
#
#   muster job run -dev examples/hello.nomad.hcl

job "hello" {
  type = "batch"

  group "greeters" {
    count = 3

    task "greet" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "echo \"Hello from $NOMAD_ALLOC_NAME\""]
      }

      resources {
        cpu    = 50
        memory = 16
      }
    }
  }
}
