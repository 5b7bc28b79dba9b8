import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mdfe.errors import InputError, redact_credentials
from search.storage.result_store import ResultStore


@given(
    st.sampled_from(["", "http:/", "http//", "https:", "s3:///", "htp://", "s3;//", "/home/me/", "'", "--storage="]),
    st.text("ab1/+=:@#?", max_size=6),
)
def test_a_password_in_a_mistyped_uri_is_redacted(prefix, password_infix):
    message = redact_credentials(f"cannot use {prefix}me:s3cr{password_infix}zz@host/x now")
    assert message.endswith("***@host/x now")
    assert not re.search("s3cr|zz", message)


def test_text_without_credentials_is_unchanged():
    text = "rows: Rank@1 of me@host at http://127.0.0.1:5000/#/x, s3://***@bucket"
    assert redact_credentials(text) == text


@pytest.mark.parametrize("location", ["s3:/bucket/store", "id:secret@bucket/store", "AKIAIOSFODNN7EXAMPLE:se/cret@b"])
def test_a_mistyped_uri_is_not_used_as_a_directory(tmp_path, location):
    with pytest.raises(InputError, match="s3://BUCKET/PATH"):
        ResultStore(str(tmp_path / location))
