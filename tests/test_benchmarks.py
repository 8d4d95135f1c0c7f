import csv

import torch
from support import ROOT, randomize

from cm2ray.data.manifest_reading import read_manifest
from cm2ray.networks.sensor import VideoBackbone
from cm2ray.networks.settings import Architecture, EncoderSpec
from cm2ray.networks.uniformer import UniFormerV2
from cm2ray.signals.durations import read_duration


def test_baseline_encoder_matches_dense_backbone(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import paper

    architecture = Architecture(16, 3, 2, 8, 32, global_blocks=2)
    weights = randomize(UniFormerV2(architecture)).state_dict()
    baseline = paper.Encoder(16, 3, 2, 8, 32, 2)
    backbone = VideoBackbone(EncoderSpec(architecture, 4, None, False), weights)
    baseline.load_state_dict(weights)
    frames = torch.randint(256, (2, 4, 32, 32, 3), dtype=torch.uint8)
    torch.testing.assert_close(baseline.eval()(frames), backbone.eval()(frames))


def test_joined_recordings_hold_each_clip_with_rest(demo_manifest, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import join_clips

    monkeypatch.setattr("sys.argv", ["", str(demo_manifest), str(tmp_path), "--height", "16"])
    join_clips.main()
    clips = read_manifest(str(demo_manifest)).clips
    for row in read_manifest(str(tmp_path / "recordings.csv")).clips:
        with open(tmp_path / f"annotations/{row.clip_id}.csv") as file:
            annotations = list(csv.DictReader(file))
        group = row.split, row.subject
        expected_labels = [clip.label for clip in clips if (clip.split, clip.subject) == group]
        assert sorted(item["label"] for item in annotations) == sorted(expected_labels)
        for source in row.sources.values():
            rest_seconds = read_duration(source.recording, "video") - float(annotations[-1]["end"])
            # The recording ends on a frame.
            assert 0.9 < rest_seconds < 3.1
