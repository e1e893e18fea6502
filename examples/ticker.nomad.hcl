# A service that runs until it is stopped. Submit it again with another message to watch a rolling
# update:
#
#   muster job run -var message=tock examples/ticker.nomad.hcl

variable "message" {
  type    = string
  default = "tick"
}

job "ticker" {
  group "tickers" {
    count = 2

    update {
      max_parallel     = 1
      health_check     = "task_states"
      min_healthy_time = "2s"
      auto_revert      = true
    }

    network {
      port "status" {}
    }

    task "tick" {
      driver = "raw_exec"

      env {
        MESSAGE = var.message
      }

      config {
        command = "/bin/sh"
        args = ["-c", <<-END
          echo "$NOMAD_ALLOC_NAME has port $NOMAD_PORT_status"
          while echo "$MESSAGE"; do sleep 2; done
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
