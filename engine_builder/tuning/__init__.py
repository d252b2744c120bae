"""Build, check and time a bundle's candidates on the device, and serve the fastest right one."""
