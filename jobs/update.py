"""`cm2ray update`, for `ray job submit -- python jobs/update.py [RECIPE] [key=value ...]`."""

import sys

from cm2ray.cli import main

if __name__ == "__main__":
    main(["update", *sys.argv[1:]])
