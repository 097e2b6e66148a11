import socket
import sys
from pathlib import Path

from programs import cli, shown


def test_accelerate_launch_with_two_processes(tmp_path):
    (tmp_path / "train.py").write_text(
        f"import sys; sys.path.append({str(Path(__file__).parents[1] / 'python')!r})\n"
        "import tiny; tiny.trainer('trained', [], max_steps=3).train()"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # accelerate starts several processes on one machine only through its multi-GPU launcher.
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
    ]
    loopback = ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    result = cli("run", "--", *launcher, *loopback, "train.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    summary = shown(tmp_path)
    assert (summary["world_size"], summary["steps"]["count"]) == (2, 3)
    assert [rank["tokens"]["real"] for rank in summary["ranks"]] == [96, 96]
