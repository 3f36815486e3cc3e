"""The back ends, which turn loop IR into code for one kind of device, and run it."""
