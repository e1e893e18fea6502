# A task that fails twice and then succeeds, within its restart policy:
#
#   muster job run -dev examples/retry.nomad.hcl

job "retry" {
  type = "batch"

  group "flaky" {
    restart {
      attempts = 3
      delay    = "1s"
    }

    task "try" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args = ["-c", <<-END
          # The task's directory outlives a restart.
          [ -e local/tries ] && read tries < local/tries
          tries=$((tries + 1))
          echo $tries > local/tries
          echo "attempt $tries"
          [ $tries -ge 3 ]
          END
        ]
      }

      resources {
        cpu    = 50
        memory = 16
      }
    }
  }
}
