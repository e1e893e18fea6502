# Every kind of block.
namespace "a-*" {
  policy       = "read"
  capabilities = ["read-fs", "deny"]
  variables {
    path "x/*" { capabilities = ["list"] }
  }
}
host_volume "v" { policy = <<-END
  write
  END
}
/* and */ node_pool = { "p" = [{ policy = "w\u0072ite" }] }
operator { policy = "${"x"}", n = -1.5e3, on = true }
