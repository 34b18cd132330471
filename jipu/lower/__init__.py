"""From a `Plan` to calls for the devices that there are, which the executor and the report read."""
