# A cluster of one machine, which listens on loopback. Without ACLs, every user of this machine can
# run jobs on it. `muster cluster init` writes the files for a secure cluster of several.
# The keys are in /usr/share/doc/muster/docs/agent.md.

data_dir = "/var/lib/muster"

server {
  enabled = true
}

client {
  enabled = true
}

# raw_exec runs commands as root, with no isolation.
plugin "raw_exec" {
  config {
    enabled = false
  }
}
