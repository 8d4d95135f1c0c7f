"""`cm2ray serve`, for `ray job submit -- python jobs/serve.py MODEL`."""

import sys

from cm2ray.cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
