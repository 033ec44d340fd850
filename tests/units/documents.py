"""Random trees of documents, with repeated texts and some empty ones."""

import itertools

from hypothesis import strategies as st

from twinlens.wire import Doc


def _number(docs):
    counter = itertools.count()
    for doc in everything(docs):
        doc.id = str(next(counter))
    return docs


def everything(docs):
    for doc in docs:
        yield doc
        yield from everything(doc.chunks)
        yield from everything(doc.matches)


_texts = st.sampled_from(["", "a", "b", "c", "d", "e"])
_trees = st.recursive(
    st.builds(Doc, text=_texts),
    lambda docs: st.builds(
        Doc, text=_texts, chunks=st.lists(docs, max_size=3), matches=st.lists(docs, max_size=4)
    ),
    max_leaves=12,
)
forests = st.lists(_trees, max_size=4).map(_number)
