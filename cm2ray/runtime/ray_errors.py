"""Finding the cause of an error that Ray wrapped on its way from another process."""

import errno

import ray

from cm2ray.errors import CorruptFileError, ResourceUnavailableError, UserError

_PERSISTENT_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def find_user_error(error: BaseException | None) -> Exception | None:
    """The ``UserError`` or ``OSError`` in the chain of causes, if there is one."""
    while error is not None:
        is_wrapper = isinstance(error, ray.exceptions.RayTaskError)
        if not is_wrapper and isinstance(error, UserError | OSError):
            return error
        worker_errors = getattr(error, "worker_failures", {}).values()
        error = getattr(error, "cause", None) or error.__cause__ or next(iter(worker_errors), None)
    return None


def is_fatal_error(error: Exception | None) -> bool:
    """Whether any other stage or trial would fail in the same way."""
    if getattr(error, "errno", None) in _PERSISTENT_ERROR_CODES:
        return True
    return isinstance(error, ResourceUnavailableError | CorruptFileError | PermissionError)
