"""Stands in for `python` and `dvc` on the tests' PATH, and has `server.py` fork the commands that it can."""

import json
import os
import socket
import sys


def read_at_import(environment):
    """The variables that the server's libraries have read already."""
    return {name: value for name, value in environment.items() if name.startswith(("HF_", "PYTHONPATH"))}


def main(settings_file, *words):
    with open(settings_file) as file:
        settings = json.load(file)
    if words[:1] == ("compress.py",):  # a study's script, whose imports take most of its time
        words = ("-m", "compress", *words[1:])
    is_ours = words[:1] == ("-m",) and words[1].startswith(("stages", "dvc", "compress"))
    if not is_ours or read_at_import(os.environ) != settings["variables"]:
        os.execv(settings["python"], [settings["python"], *words])
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(settings["address"])
        socket.send_fds(connection, [b" "], [0, 1, 2])
        connection.sendall(json.dumps([words[1], words[2:], os.getcwd(), dict(os.environ)]).encode() + b"\n")
        sys.exit(int(connection.recv(16) or 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
