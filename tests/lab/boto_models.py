"""Loads botocore's descriptions of EC2 and SSM once for a process and its forks."""

import functools


@functools.cache
def share_between_sessions():
    """Each boto3 session would parse megabytes of JSON again, which takes half a second."""
    import botocore.config
    import botocore.session

    botocore.session.create_loader = functools.cache(botocore.session.create_loader)
    for service in ("ec2", "ssm"):  # making a client loads all that it needs, and sends nothing
        botocore.session.Session().create_client(
            service,
            "us-west-2",
            endpoint_url="http://127.0.0.1",
            aws_access_key_id="unused",
            aws_secret_access_key="unused",
            config=botocore.config.Config(defaults_mode="legacy"),
        )
