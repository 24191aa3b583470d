"""This folder has all that depends on the operating system: memory, processes, files, sockets."""
