"""Installed as `sitecustomize`: makes the real engine fail for as long as a file of that name is in $FAULTS.
There it also notes how many requests were open at each step."""

import os
import sys
import time
from pathlib import Path

if "pumice.engine.process" in " ".join(sys.orig_argv):
    from pumice.engine.engine import Engine
    from pumice.errors import DeviceLostError

    def with_faults(method, stage):
        def faulty(engine, *arguments):
            if stage == "step":
                with Path(os.environ["FAULTS"], "steps").open("a") as steps:
                    print(len(engine._open), file=steps)
            while Path(os.environ["FAULTS"], f"hang-{stage}").exists():
                time.sleep(0.5)
            if Path(os.environ["FAULTS"], f"lose-{stage}").exists():
                raise DeviceLostError("the device was lost")
            return method(engine, *arguments)

        return faulty

    Engine.__init__ = with_faults(Engine.__init__, "load")
    Engine.step = with_faults(Engine.step, "step")
