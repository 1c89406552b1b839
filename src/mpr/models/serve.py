"""The local model's process: serves a GGUF file, prints its address, and ends when stdin does."""

import os
import sys
import threading
from typing import Any

MAX_CONTEXT = 8192


def parameters(path: str) -> Any:
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = path
    params.api_keys = [os.environ["LLAMA_API_KEY"]]
    params.n_parallel = int(os.environ.get("LLAMA_ARG_N_PARALLEL") or 1)
    params.n_ctx = MAX_CONTEXT * params.n_parallel
    # The prompts of other roles and episodes wait here while they are not in a slot.
    params.cache_ram_mib = 1024
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = _threads()
    if all(device["name"] == "CPU" for device in xllamacpp.get_device_info()):
        # On a CPU, flash attention doubles the time of a step that adds only a few tokens.
        params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.n_ubatch = 128
    params.ui = params.endpoint_slots = params.warmup = False
    params.verbosity = 1
    return params


def _threads() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return int(os.environ.get("LLAMA_ARG_THREADS") or min(cores, max(4, cores // 2), 16))


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    watcher = threading.Thread(target=_end_with_parent, daemon=True)
    watcher.start()
    # Only the address may reach the parent's pipe; whatever llama.cpp prints goes to the log.
    parent = os.dup(1)
    os.dup2(2, 1)
    import xllamacpp

    server = xllamacpp.Server(parameters(sys.argv[1]))
    os.write(parent, f"{server.listening_address}\n".encode())
    watcher.join()


if __name__ == "__main__":
    main()
