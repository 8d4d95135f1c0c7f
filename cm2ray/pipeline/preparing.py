"""What every run starts with: its manifest, and a context for each split."""

from collections.abc import Sequence

from cm2ray import storage
from cm2ray.config import DEMO_MANIFEST, Settings
from cm2ray.data import demo
from cm2ray.data.leakage import NO_RECORD_NOTE
from cm2ray.errors import UserError
from cm2ray.model.serialization import INDEX_FILE
from cm2ray.pipeline import lock, runtimes
from cm2ray.pipeline.base import Base
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import Dataset
from cm2ray.pipeline.graph import Graph
from cm2ray.pipeline.workspace import Workspace
from cm2ray.signals.recordings import list_recording_files


def locate_manifest(settings: Settings, workspace: Workspace) -> str:
    """The manifest's path. The demo's is generated first."""
    if settings.manifest != DEMO_MANIFEST:
        return settings.manifest
    workspace.write_markers()
    workspace.console.print(f"Demo clips: {workspace.output}/data")
    return demo.generate_dataset(
        f"{workspace.output}/data", pairs_per_class=demo.UNLABELLED_PAIRS_PER_CLASS
    )


def create_contexts(
    datasets: Sequence[Dataset],
    settings: Settings,
    workspace: Workspace,
    base: Base | None,
    is_small: bool = False,
) -> list[Context]:
    """One for each split of the manifest, all with one graph and one runtime.

    A run that ``is_small`` starts no cluster of its own.
    """
    index_uri = f"{workspace.output}/model/{INDEX_FILE}"
    if datasets[0].manifest.split_column and storage.exists(index_uri):
        raise UserError(
            f"output: {workspace.output} holds the model of a single split, and this manifest has "
            "several. Name another output; cache= can still share the stored clips"
        )
    if base and not base.metadata.has_complete_history:
        for dataset in datasets:
            dataset.notes.append(f"base: {NO_RECORD_NOTE}")
    for note in dict.fromkeys(note for dataset in datasets for note in dataset.notes):
        workspace.console.print(note)
    create_runtime = runtimes.create_light_runtime if is_small else runtimes.create_runtime
    runtime = create_runtime(
        runtimes.build_runtime_settings(settings),
        workspace.console,
        _list_shared_files(datasets[0], workspace),
        f"{workspace.cache}/ray",
    )
    graph = Graph(workspace, runtime)
    contexts = []
    for dataset in datasets:
        context = Context(settings, dataset, workspace, runtime, graph, base)
        split_column = dataset.manifest.split_column
        contexts.append(context.extend_title_prefix(split_column) if split_column else context)
    return contexts


def _list_shared_files(dataset: Dataset, workspace: Workspace) -> dict[str, str]:
    """Files that every node of a cluster must see, by the setting or cell that names them."""
    shared_files = {
        "output": f"{workspace.output}/{lock.FILE_NAME}",
        "cache": f"{workspace.lease_directory}/{lock.FILE_NAME}",
    }
    for name in dataset.sensors:
        clip = dataset.select_clips(name)[0]
        uri = clip.sources[name].recording.uri
        shared_files[f"manifest, row {clip.manifest_row}, {name}"] = min(
            list_recording_files(uri) or [uri]
        )
    return shared_files
