"""`cm2ray resume`, for `ray job submit -- python jobs/resume.py OUTPUT [key=value ...]`."""

import sys

from cm2ray.cli import main

if __name__ == "__main__":
    main(["resume", *sys.argv[1:]])
