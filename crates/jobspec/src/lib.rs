//! Job files and agent configuration in HCL and JSON.
