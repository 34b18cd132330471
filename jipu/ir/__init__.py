"""The form that all passes share: flat lists of JAX equations that know their stage and source."""
