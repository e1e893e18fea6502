# Takes the lab's whole budget, which nobody else wants yet.

job "crunch" {
  type  = "batch"
  queue = "root.lab.analytics"

  group "shard" {
    count = 4

    task "work" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "echo working; exec sleep 8"]
      }

      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
