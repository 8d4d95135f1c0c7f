"""A sensor without a signal gives no prediction, and no non-finite value passes as a result."""

import json
import shutil

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score
from support import CM2NET_MODEL, CM3T_MODEL, ROOT, write_action_recording

from cm2ray import Recognizer, UserError
from cm2ray.data.demo import write_video
from cm2ray.data.settings import SideSettings
from cm2ray.data.side_alignment import SideRequest
from cm2ray.evaluation.collapse import find_collapse
from cm2ray.evaluation.metrics import add_agreement, compute_kappa
from cm2ray.evaluation.scores import SubsetScores
from cm2ray.model.serialization import read_metadata, write_model
from cm2ray.model.side_features import SideExtractor
from cm2ray.model.side_networks import fetch_extractor
from cm2ray.model.weights import WeightStore
from cm2ray.signals.liveness import NoSignalError, find_idle_state, fit_idle_states
from cm2ray.signals.recordings import Recording, Source
from cm2ray.signals.settings import ClipFormat
from cm2ray.signals.spans import WITH_VIDEO, UnreadableClipError
from cm2ray.signals.stored_clip import StoredClip
from cm2ray.signals.video import decode_video
from cm2ray.signals.video_signal import VideoSignal

CLIP = dict(np.load(ROOT / "tests/released/1/clip.npz"))
RNG = np.random.default_rng(0)
SIDE_MODALITY = next(name for name in CLIP if name not in ("rgb", "depth"))
DEAD_FRAMES = {
    "black": np.zeros_like(CLIP["rgb"]),
    "white": np.full_like(CLIP["rgb"], 255),
    "solid blue": np.zeros_like(CLIP["rgb"]) + np.uint8([0, 0, 255]),
    "covered lens": RNG.normal(12, 4, CLIP["rgb"].shape).clip(0).astype(np.uint8),
    "frozen": CLIP["rgb"][[3] * 9],
}


@pytest.mark.parametrize("name", DEAD_FRAMES)
def test_dead_sensor_is_left_out_of_the_fusion(name):
    recognizer = Recognizer.load(CM2NET_MODEL)
    fused = recognizer.predict(rgb=DEAD_FRAMES[name], depth=CLIP["depth"])
    assert fused.probabilities == recognizer.predict(depth=CLIP["depth"]).probabilities
    assert fused.modalities == ["depth"]
    assert fused.notes[0].startswith("rgb is not used, because its frames")


@pytest.mark.parametrize("model", [CM2NET_MODEL, CM3T_MODEL])
def test_prediction_is_unknown_without_a_live_sensor(model, cli, tmp_path):
    write_video(str(tmp_path / "a.mp4"), DEAD_FRAMES["frozen"], 10, "libx264", "yuv420p")
    status, output, errors = cli("predict", model, f"rgb={tmp_path / 'a.mp4'}", "--json")
    note = "rgb is not used, because its frames do not change."
    assert (status, errors.strip()) == (0, note)
    assert json.loads(output) == {"label": "unknown", "probabilities": {}, "notes": [note]}
    recognizer = Recognizer.load(model)
    dead, live = recognizer.predict_batch(rgb=[DEAD_FRAMES["black"], CLIP["rgb"]])
    assert (dead.label, dead.confidence) == ("unknown", 0)
    assert live == recognizer.predict(rgb=CLIP["rgb"])


def test_depth_with_only_stray_readings_is_blank():
    frames = np.where(RNG.random((6, 240, 320)) < 0.0005, 3000, 0).astype(np.uint16)
    assert find_idle_state(VideoSignal(ClipFormat(4, 224)).convert_array(frames)) == "blank"


@pytest.mark.parametrize("pattern", ["utd_mhad/rgb", "utd_mhad/depth", "nvgesture/ir"])
def test_real_subject_at_rest_is_live(real_data, pattern):
    for path in sorted((real_data / pattern).iterdir())[:10]:
        pixel_format = "gray16le" if path.suffix == ".mkv" else "rgb24"
        frames = np.stack(
            [frame.to_ndarray(format=pixel_format) for frame in decode_video(str(path))]
        )
        assert find_idle_state(VideoSignal(ClipFormat(4, 112)).convert_array(frames[:4])) is None


def test_idle_state_is_normal_if_it_marks_a_class(tmp_path):
    clips = [("wave", None)] * 9 + [("wave", "blank"), ("empty seat", "frozen")]
    assert fit_idle_states(clips) == ["frozen"]
    index = shutil.copytree(CM2NET_MODEL, tmp_path / "model") / "model.json"
    index.write_text(
        json.dumps(json.loads(index.read_text()) | {"idle_states": {"rgb": ["frozen"]}})
    )
    recognizer = Recognizer.load(index.parent)
    assert recognizer.predict(rgb=DEAD_FRAMES["frozen"]).modalities == ["rgb"]
    assert recognizer.predict(rgb=DEAD_FRAMES["black"]).modalities == []


def test_timeline_and_evaluate_report_a_covered_camera(tmp_path, cli):
    live = write_action_recording(tmp_path, ["moving_left"] * 2, 1.5)["rgb"]
    frames = np.stack([frame.to_ndarray(format="rgb24") for frame in decode_video(str(live))])
    covered = np.concatenate([frames, 0 * frames, 0 * frames])
    write_video(str(tmp_path / "a.mkv"), covered, 10, "ffv1", "bgr0")
    timeline = Recognizer.load(CM2NET_MODEL).timeline(rgb=tmp_path / "a.mkv", threshold=0)
    last = timeline.segments[-1]
    assert (last.label, last.end) == ("unknown", 9)
    assert 3 < last.start < 4.5
    assert "rgb has no signal in" in timeline.notes[0]

    rows = ["label,split,start,end,rgb", "moving_left,test,0,1.5,a.mkv", "moving_up,test,4,5,a.mkv"]
    (tmp_path / "m.csv").write_text("\n".join(rows))
    _, output, errors = cli("evaluate", CM2NET_MODEL, tmp_path / "m.csv", "--json")
    entry = json.loads(output)["rgb"]
    assert (entry["clips"], entry["excluded"]) == (1, 1)
    assert "In row 3, its frames are blank" in errors


def test_class_named_unknown_is_distinct_from_no_prediction(tmp_path):
    index = shutil.copytree(CM2NET_MODEL, tmp_path / "model") / "model.json"
    index.write_text(index.read_text().replace('"moving_left"', '"Unknown"'))
    recognizer = Recognizer.load(index.parent)
    video = write_action_recording(tmp_path, ["moving_left"], 1.4)["rgb"]
    assert [s.label for s in recognizer.timeline(rgb=video, threshold=0)] == ["Unknown"]
    assert [s.label for s in recognizer.timeline(rgb=video, threshold=1)] == ["(unknown)"]
    assert recognizer.predict(rgb=DEAD_FRAMES["black"]).label == "(unknown)"


@pytest.mark.parametrize(
    ("amplitude", "bad_value", "expected"),
    [
        (0, 0, NoSignalError),
        (0.5, np.nan, UnreadableClipError),
        (0.5, np.inf, UnreadableClipError),
        (0.5, 1e38, UnreadableClipError),
        (0.001, 0, np.ndarray),
    ],
)
def test_silent_or_non_finite_audio_gives_no_features(
    tiny_extractors, tmp_path, amplitude, bad_value, expected
):
    samples = (amplitude * np.sin(np.arange(16_000) / 5)).astype(np.float32)
    samples[8000] = bad_value
    with av.open(str(tmp_path / "a.wav"), "w") as container:
        stream = container.add_stream("pcm_f32le", 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = 16_000
        container.mux(stream.encode(frame))
    weights = WeightStore(str(tmp_path))
    weights_uri = str(tiny_extractors / "audio/model.safetensors")
    spec, _ = fetch_extractor("audio", weights_uri, SideSettings(), weights)
    extractor = SideExtractor(spec, VideoSignal(ClipFormat()), weights.directory, "cpu")
    audio = Source(Recording(str(tmp_path / "a.wav")), WITH_VIDEO)
    request = SideRequest(audio, Source(Recording("video")))
    video_clip = StoredClip([], 8, seconds=1, start=0)
    [(_, features)] = extractor.extract_features([request], lambda _: video_clip)
    assert type(features) is expected


def test_all_zero_array_is_left_out_and_extreme_values_are_rejected():
    recognizer = Recognizer.load(CM3T_MODEL)
    prediction = recognizer.predict(rgb=CLIP["rgb"], **{SIDE_MODALITY: 0 * CLIP[SIDE_MODALITY]})
    assert prediction.scores == recognizer.predict(rgb=CLIP["rgb"]).scores
    assert prediction.notes == [f"{SIDE_MODALITY} is not used, because all its values are 0."]
    with pytest.raises(UserError, match="above the limit"):
        recognizer.predict(rgb=CLIP["rgb"], **{SIDE_MODALITY: CLIP[SIDE_MODALITY] + 1e37})


def test_non_finite_scores_raise(tmp_path):
    directory = str(shutil.copytree(CM2NET_MODEL, tmp_path / "weights"))
    metadata = read_metadata(directory)
    weights = WeightStore(directory)
    embeddings = weights.load_tensor(metadata.label_embeddings)
    file = weights.save_tensor("labels", embeddings * np.nan)
    metadata = metadata.model_copy(update={"label_embeddings": file})
    write_model(metadata, directory, str(tmp_path / "model"))
    recognizer = Recognizer.load(tmp_path / "model")
    with pytest.raises(UserError, match="scores of rgb hold NaN"):
        recognizer.predict(rgb=CLIP["rgb"])


def test_array_modality_is_cut_to_its_video_by_its_sample_rate(tmp_path, cli):
    frames = CLIP["rgb"]
    values = np.random.default_rng(0).normal(size=CLIP[SIDE_MODALITY].shape)
    write_video(str(tmp_path / "a.mkv"), frames, 10, "ffv1", "bgr0")
    longer = np.concatenate([values, -values[::-1]])
    np.save(tmp_path / "longer.npy", longer)
    recognizer = Recognizer.load(CM3T_MODEL)
    sample_rate_option = {f"{SIDE_MODALITY}_fps": 10}
    expected = recognizer.predict(rgb=tmp_path / "a.mkv", **{SIDE_MODALITY: values}).probabilities
    files = f"rgb={tmp_path / 'a.mkv'}", f"{SIDE_MODALITY}={tmp_path / 'longer.npy'}"
    output = cli("predict", CM3T_MODEL, *files, f"{SIDE_MODALITY}_fps=10", "--json")[1]
    assert json.loads(output)["probabilities"] == expected
    assert json.loads(cli("predict", CM3T_MODEL, *files, "--json")[1])["probabilities"] != expected
    sample = recognizer.sample(
        rgb=frames, rgb_fps=10, **{SIDE_MODALITY: longer}, **sample_rate_option
    )
    assert np.array_equal(
        sample[SIDE_MODALITY],
        recognizer.sample(rgb=frames, **{SIDE_MODALITY: values})[SIDE_MODALITY],
    )
    with pytest.raises(UserError, match="add rgb_fps="):
        recognizer.predict(rgb=frames, **{SIDE_MODALITY: longer}, **sample_rate_option)


def test_cm3t_loads_only_the_requested_modalities():
    recognizer = Recognizer.load(CM3T_MODEL, modalities=["rgb"])
    assert recognizer.modalities == ["rgb"]
    with pytest.raises(UserError, match=f"no sensor '{SIDE_MODALITY}'"):
        recognizer.predict(rgb=CLIP["rgb"], **{SIDE_MODALITY: CLIP[SIDE_MODALITY]})
    with pytest.raises(UserError, match="no sensor 'gaze'"):
        Recognizer.load(CM3T_MODEL, modalities=["gaze"])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=30))
def test_kappa_equals_scikit_learns(pairs):
    first, second = np.array([(0, 0), (1, 1), *pairs]).T
    assert compute_kappa(first, second) == pytest.approx(cohen_kappa_score(first, second))


def test_constant_sensor_has_no_agreement_beyond_chance_and_has_collapsed():
    targets = np.repeat([0, 1], [86, 14])
    teacher = np.eye(2)[targets]
    student = np.eye(2)[0 * targets]
    scores = SubsetScores.from_sensors({"rgb": teacher, "ir": student})
    metrics = add_agreement({}, scores, np.ones(100, bool))
    assert metrics["ir"] == {"agreement": 86, "agreement_beyond_chance": 0, "unlabelled": 100}
    assert "predicts 'idle' for 100 of 100" in find_collapse(student, targets, ["idle", "wave"])
    rare_targets = np.repeat([0, 1], [99, 1])
    assert find_collapse(np.eye(2)[rare_targets], rare_targets, ["idle", "wave"]) == ""
