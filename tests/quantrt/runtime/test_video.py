"""Files are real. Live sources are doubles here; benchmarks/video.py runs a real RTSP server."""

import json
import queue
import socket
import threading
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import quantrt
from quantrt.cli.app import make_app
from quantrt.cli.predict import predict as predict_command
from quantrt.runtime.video.source import VideoSource
from quantrt.vision.tracking import Tracker
from tests.extras import needs_module, needs_program
from tests.service.doubles import until
from tests.service.images import SCENE

av, _ = needs_module("av"), needs_module("norfair")
decode, reader, gstreamer = (
    needs_module(f"quantrt.runtime.video.{name}") for name in ("decode", "reader", "gstreamer")
)
FRAMES, STEP_PX = 12, 3


def write_video(path, codec="h264", pixels="yuv420p", frames=FRAMES, options=None, rotation=0, **colour):
    """The scene, moving right."""
    with av.open(str(path), "w", options=options or {}) as container:
        quick = {"preset": "ultrafast", "bf": "2"} if codec == "h264" else {"cpu-used": "16"}
        stream = container.add_stream(codec, 25, options=quick)
        stream.width, stream.height, stream.pix_fmt, stream.bit_rate = 480, 360, pixels, 3_000_000
        for name, value in colour.items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(frames):
            rgb = np.pad(SCENE.rgb, ((0, 0), (STEP_PX * index, 0), (0, 0)), "edge")[:, :480]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a: b%d.mp4", options={"movflags": "faststart"})


@pytest.fixture(scope="module")
def model(detector_bundle):
    with quantrt.load(detector_bundle, backend="onnxruntime", threads=1) as model:
        yield model


def predict(*arguments):
    flags = ["predict", *map(str, arguments), "--backend", "onnxruntime", "--threads", "1"]
    return CliRunner().invoke(make_app(["predict"]), flags, catch_exceptions=False)


def decoding_threads():
    return [thread for thread in threading.enumerate() if thread.name == "quantrt-video"]


def test_the_command_prints_every_frame_with_stable_ids_and_draws_a_video(detector_bundle, clip, tmp_path):
    done = predict(detector_bundle, clip, "--jsonl", "--track", "--out", tmp_path / "drawn.mp4")
    replies = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(each["frame"], each["time_s"]) for each in replies] == [(n, n / 25) for n in range(FRAMES)]
    tracks = [{each["track_id"]: each["box"] for each in reply["detections"]} for reply in replies]
    assert all(each.keys() == {1, 2, 3} for each in tracks)
    moved = [tracks[-1][key][0] - tracks[0][key][0] for key in (1, 2, 3)]
    np.testing.assert_allclose(moved, STEP_PX * (FRAMES - 1), atol=8)
    assert [path.name for path in tmp_path.iterdir()] == ["drawn.mp4"]
    with av.open(str(tmp_path / "drawn.mp4")) as drawn:
        assert [frame.time for frame in drawn.decode(video=0)] == [n / 25 for n in range(FRAMES)]
    assert "frame 1 at 0.04 s: 3 detections" in predict(detector_bundle, clip).stdout


def test_a_progress_bar_leaves_the_lines_on_stdout(detector_bundle, clip, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    predict_command(detector_bundle, [clip], jsonl=True, backend="onnxruntime", threads=1)
    printed = capsys.readouterr()
    assert len(list(map(json.loads, printed.out.splitlines()))) == FRAMES and "100%" in printed.err


@pytest.mark.parametrize(
    "kind",
    [
        {"name": "a.mkv", "colorspace": 1},
        {"name": "a.mkv", "pixels": "yuv420p10le"},
        {"name": "a.avi", "codec": "mjpeg", "pixels": "yuvj422p"},
        {"name": "a.avi", "codec": "rawvideo", "pixels": "nv12"},
        {"name": "a.h264"},
    ],
)
def test_pixels_are_those_of_ffmpeg(model, kind, tmp_path):
    path = write_video(tmp_path / kind.pop("name"), frames=2, **kind)
    first, second = model.stream(path)
    with av.open(str(path)) as container:
        wanted = next(container.decode(video=0)).to_ndarray(format="rgb24")
    assert np.abs(first.image_rgb.astype(int) - wanted).mean() < 2
    assert (first.time_s, second.time_s, len(first.result)) == (0, 0.04, 3)


def test_reordered_frames_of_an_avi_keep_their_times(model, tmp_path):
    times = [each.time_s for each in model.stream(write_video(tmp_path / "a.avi", frames=6))]
    assert times == [n / 25 for n in range(6)]


def test_an_id_survives_missed_frames_and_is_never_shared():
    tracker, box = Tracker(), np.float32([[10, 10, 50, 50]])
    for step in range(5):
        assert tracker.update(box + 3 * step, np.array([0])).tolist() == [1]
    assert tracker.update(box[:0], np.array([], int)).tolist() == []
    assert tracker.update(np.vstack([box + 18] * 2), np.array([1, 0])).tolist() == [2, 1]


def test_a_phones_rotation_is_applied(model, tmp_path):
    (prediction,) = model.stream(write_video(tmp_path / "a.mp4", frames=1, rotation=-90))
    assert np.abs(prediction.image_rgb.astype(int) - np.rot90(SCENE.rgb, -1)).mean() < 8


def test_damaged_files_and_wrong_options_say_why(model, clip, segmenter_bundle, tmp_path, caplog):
    (cut := tmp_path / "cut.mp4").write_bytes(clip.read_bytes()[: -clip.stat().st_size // 4])
    assert 0 < len(list(model.stream(cut))) < FRAMES and "damaged or cut off" in caplog.text
    (text := tmp_path / "text.mp4").write_text("no video")
    for source, cause in ((text, "Invalid data"), (tmp_path / "gone.mp4", "No such file"), (0, "not int")):
        with pytest.raises(quantrt.InputError, match=cause):
            model.stream(source)
    for arguments, cause in {
        (model.bundle.path, clip, "--out", clip): "must not be that source",
        (model.bundle.path, clip, "--out", tmp_path / "a.avi"): "End the name with",
        (model.bundle.path, "rtsp://127.0.0.1/a", "--json"): "Use --jsonl",
        (model.bundle.path, "a.jpg", "--track"): "through a video",
        (segmenter_bundle, clip, "--track"): "gives no boxes",
    }.items():
        with pytest.raises(quantrt.InputError, match=cause):
            predict(*arguments)


def test_leaving_a_loop_stops_the_decoder(model, clip):
    for _ in model.stream(clip):
        assert decoding_threads()
        break
    assert not decoding_threads()


@pytest.mark.parametrize(
    "rest",
    [
        "u:SECRET@{}/a",
        "u:a@SECRET@{}",
        "{}/a?password=SECRET",
        "{}/user=u_password=SECRET",
        "{}/a?p=b@SECRET",
    ],
)
def test_no_error_holds_a_password(model, rest):
    with socket.socket() as closed:  # Bound and not listening, so the port is ours and refuses.
        closed.bind(("127.0.0.1", 0))
        url = "rtsp://" + rest.format(f"127.0.0.1:{closed.getsockname()[1]}")
        for call in (model.stream, model.predict, lambda url: predict(url, "a.jpg")):
            with pytest.raises(quantrt.InputError) as caught:
                call(url)
            assert "SECRET" not in "".join(traceback.format_exception(caught.value))
    assert VideoSource.of("rtsp://u:SE/CRET@camera/a").name == "rtsp://..."


def test_a_live_source_drops_stale_frames_and_reconnects(monkeypatch, caplog):
    monkeypatch.setattr(reader, "RETRY_S", [0])
    monkeypatch.setattr(reader, "MAX_BACKLOG_S", 0)
    times, attempts = queue.Queue(), iter([True, False, False, True])

    def frames():
        while (time_s := times.get(timeout=60)) is not None:
            yield decode.Frame(None, time_s)
        raise quantrt.InputError("Lost.")

    def connect():
        if not next(attempts):
            raise quantrt.InputError("Refused.")
        return SimpleNamespace(frames=frames, close=lambda: None)

    live = reader.FrameReader(VideoSource.of("rtsp://camera"), connect)
    entries = iter(live)
    times.put(0)
    assert next(entries)[0] == 0
    for time_s in (1, 2, None, 0, 1):
        times.put(time_s)
    until(lambda: live._decoded == 5)
    index, frame = next(entries)
    assert index == 4 and 3 < frame.time_s < 60
    assert caplog.messages == ["Lost. Reconnecting.", "Refused. Reconnecting."]
    live._closed.set()
    times.put(None)
    live.close()
    assert list(entries) == []


def test_a_slow_pipe_gives_each_frame_without_waiting_for_the_next():
    times = queue.Queue()

    def frames():
        while (time_s := times.get(timeout=60)) is not None:
            yield decode.Frame(None, time_s)

    video = SimpleNamespace(frames=frames, close=lambda: None)
    entries = iter(reader.FrameReader(VideoSource.of("pipe.h264"), lambda: video))
    for index in range(2):
        threading.Timer(0.1, times.put, [index]).start()
        assert next(entries)[0] == index
    times.put(None)
    assert list(entries) == []


def test_the_jetson_path_keeps_frames_and_times_with_a_software_element(model, tmp_path, monkeypatch):
    needs_program("gst-launch-1.0")
    path = write_video(tmp_path / "a.mkv", "libvpx", frames=4, rotation=90)
    wanted = list(model.stream(path))
    monkeypatch.setattr(gstreamer, "has_jetson_decoder", lambda: True)
    monkeypatch.setitem(gstreamer.JETSON_ELEMENTS, "vp8", "vp8dec")
    stream = model.stream(path)
    assert (stream.decoder, model.stream(path, hardware_decode=False).decoder) == ("nvv4l2decoder", "the CPU")
    for found, own in zip(stream, wanted, strict=True):
        assert found.time_s == own.time_s and (found.image_rgb == own.image_rgb).all()
    next(model.stream(path))  # Left early, it must end its child.
    monkeypatch.setitem(gstreamer.JETSON_ELEMENTS, "vp8", "missing")
    with pytest.raises(quantrt.MachineError, match=r'no element "missing".*--no-hardware-decode'):
        list(model.stream(path))
