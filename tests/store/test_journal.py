"""Property tests of the journal's frames."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from rollmill.pipeline.store.journal import Destination, Frame, SegmentWriter, read_frames
from rollmill.pipeline.store.notes import Notes
from support.strategies import json_values


def frame_of(texts, held):
    batch = pa.record_batch({"text": pa.array(texts, pa.string())})
    return Frame({Destination("rollouts", 0): batch}, Notes({"note": held, "next": texts}))


frame_lists = st.lists(
    st.builds(frame_of, st.lists(st.text()), json_values()), min_size=1, max_size=3
)


@given(frame_lists, st.data())
def test_a_journal_gives_exactly_the_frames_before_any_damage(tmp_path_factory, frames, data):
    path = tmp_path_factory.getbasetemp() / "000001.journal"
    path.unlink(missing_ok=True)
    writer, ends = SegmentWriter(path), []
    for frame in frames:
        writer.append(frame)
        ends.append(writer.size)
    writer.close()
    assert list(read_frames(path)) == frames

    sound, place = path.read_bytes(), data.draw(st.integers(0, ends[-1] - 1))
    flipped = bytes([sound[place] ^ data.draw(st.integers(1, 255))])
    for content in (sound[:place], sound[:place] + flipped + sound[place + 1 :]):
        path.write_bytes(content)
        assert list(read_frames(path)) == frames[: sum(end <= place for end in ends)]
