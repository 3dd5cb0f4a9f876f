import contextlib
import functools
import os
import ssl

import botocore.session
import pytest
import trustme

from tests.microvm.lambda_microvms import REGION, LambdaMicroVMs

# Each session would parse the services' models again, which is most of what a test here costs.
shared_loader = functools.cache(botocore.session.create_loader)


@pytest.fixture(autouse=True)
def no_real_aws(monkeypatch):
    """Keep boto3 from any real account, host or metadata address."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_ENDPOINT_URL": "http://127.0.0.1:0",  # Nothing can listen there.
        "AWS_MAX_ATTEMPTS": "1",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def aws(no_real_aws, authority, monkeypatch):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    monkeypatch.setattr(botocore.session, "create_loader", shared_loader)
    with authority.cert_pem.tempfile() as trusted, contextlib.closing(LambdaMicroVMs(tls)) as aws:
        monkeypatch.setenv("SSL_CERT_FILE", trusted)
        monkeypatch.setenv("AWS_ENDPOINT_URL", aws.url)
        yield aws
