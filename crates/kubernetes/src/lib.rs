//! A Kubernetes cluster as a pool.
