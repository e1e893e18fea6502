# One group for each entry of a map, from a dynamic block:
#
#   muster job run -dev -var 'limits={tiny=10, huge=100000}' examples/sums.nomad.hcl

variable "limits" {
  type    = map(number)
  default = { small = 100, large = 10000 }

  validation {
    condition     = min(values(var.limits)...) > 0
    error_message = "Every limit must be positive."
  }
}

job "sums" {
  type = "batch"

  dynamic "group" {
    for_each = var.limits
    labels   = [group.key]

    content {
      task "add" {
        driver = "raw_exec"

        config {
          command = "/bin/sh"
          args = ["-c", <<-END
            sum=0 n=0
            while [ $n -lt ${group.value} ]; do n=$((n + 1)); sum=$((sum + n)); done
            echo "1 + ... + $n = $sum"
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
}
