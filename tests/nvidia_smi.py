"""A stand-in for `nvidia-smi`, which answers queries about GPUs that are not there."""

H100_MIB = 81559


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def install(folder, capabilities=("9.0",), driver="580.65.06", mib=H100_MIB):
    """Writes one with a GPU for each capability. None is for a driver too old to know the field."""
    gpus = list(enumerate(capabilities))
    answers = {
        "--list-gpus": [f"GPU {i}: NVIDIA (UUID: GPU-{i}f)" for i, _ in gpus],
        "--query-gpu=index,uuid,memory.total": [f"{i}, GPU-{i}f, {mib}" for i, _ in gpus],
        "--query-gpu=driver_version": [driver for _ in gpus],
        "--query-gpu=compute_cap": list(filter(None, capabilities)),
    }
    cases = [f"{flag}) echo '{chr(10).join(lines)}';;" for flag, lines in answers.items() if lines]
    script(folder / "nvidia-smi", f"case $1 in {' '.join(cases)} *) echo Failed; exit 2;; esac")
