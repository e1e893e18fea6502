# Needs both of its members at once. That is its team's guarantee, so two shards make way.

job "train" {
  type  = "batch"
  queue = "root.lab.vision"

  gang {}

  group "worker" {
    count            = 2
    max_run_duration = "1m"

    task "step" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "echo \"rank $RANK of $WORLD_SIZE, peers $MUSTER_PEERS\"; sleep 2"]
      }

      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
