"""Maps a `Plan` onto JAX devices, compiles its programs and dispatches them."""
