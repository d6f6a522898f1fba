"""Imports the slow libraries once, and forks a process for each command that `client.py` sends.

A forked command has its own process, folder, environment, streams and exit status, as one started from a shell has.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
from importlib import import_module

PRELOADED = """
    transformers.models.auto.tokenization_auto transformers.models.gpt2.modeling_gpt2
    transformers.models.llama.modeling_llama matplotlib.figure dvc.cli dvc.repo dvc.stage.run dvc.fs
    stages.run.steps stages.pipeline.report stages.pipeline.download stages.pipeline.sample
    stages.models.memory stages.cli.main stages.cli.evaluate stages.cli.report stages.export.samples
"""


def serve(address):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(64)
        print("listening", flush=True)
        for name in PRELOADED.split():
            import_module(name)
        import_module("stages.util.worker")._call_worker = lambda _, function, arguments: function(*arguments)
        gc.freeze()
        threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()  # the tests have ended
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    connection.sendall(str(run(connection)).encode())
                    os._exit(0)


def run(connection):
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    module, words, folder, environment = json.loads(connection.makefile().readline())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [module, *words]
    sys.path += [folder] * (module == "compress")
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    serve(sys.argv[1])
