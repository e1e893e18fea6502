# Set this with -var greeting=Hi, with -var-file, or with MUSTER_VAR_greeting.
variable "greeting" {
  type    = string
  default = "Hello"
}

job "example" {
  # A service is kept running. A batch job runs to its end, and a system job runs on every node.
  type = "service"

  # A group's tasks run together on one node. Each copy of the group is an allocation.
  group "greeters" {
    count = 2

    # Each allocation gets a free port, which its tasks find in NOMAD_PORT_http.
    network {
      port "http" {}
    }

    # A new version replaces one allocation at a time, and is undone if it does not stay up.
    update {
      max_parallel     = 1
      min_healthy_time = "3s"
      auto_revert      = true
    }

    task "greet" {
      # raw_exec starts a plain process, without isolation. A node has to enable it; -dev does.
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "while :; do echo \"$GREETING from port $NOMAD_PORT_http\"; sleep 1; done"]
      }

      env {
        GREETING = var.greeting
      }

      # What the scheduler sets aside for the task, in MHz and MiB.
      resources {
        cpu    = 100
        memory = 32
      }
    }
  }
}
