# Your own clips without a GPU, in color or depth. Start here.
extends: compact
