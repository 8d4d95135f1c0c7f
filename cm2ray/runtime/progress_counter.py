"""The actor that collects progress. It has a module of its own, so that it starts quickly."""


class ProgressCounter:
    """An actor with a count and a note for each task, and the reports that await the driver."""

    def __init__(self) -> None:
        self._states: dict[int, tuple[int, str]] = {}
        self._reports: dict[int, list[bytes]] = {}

    def add_progress(self, task_id: int, count: int) -> None:
        done_count, _ = self._states.get(task_id, (0, ""))
        self.set_progress(task_id, done_count + count, "")

    def set_progress(self, task_id: int, done_count: int, note: str) -> None:
        self._states[task_id] = done_count, note

    def add_report(self, task_id: int, report: bytes) -> None:
        self._reports.setdefault(task_id, []).append(report)

    def pop_updates(self, task_id: int) -> tuple[int, str, list[bytes]]:
        return *self._states.get(task_id, (0, "")), self._reports.pop(task_id, [])
