"""`python -m stepscope.fms`: fms-hf-tuning's command line, with `--trackers stepscope` known."""

import runpy

from stepscope.fms import register

if __name__ == "__main__":
    register()
    runpy.run_module("tuning.sft_trainer", run_name="__main__", alter_sys=True)
