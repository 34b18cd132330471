"""The devices that JAX runs on."""
