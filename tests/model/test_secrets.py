import pytest

from fabci.model.secrets import Secrets


@pytest.mark.parametrize(
    ("flag", "word", "masked"),
    [
        ("--env", "A_TOKEN=two words", "A_TOKEN=***"),
        ("--env", "A_TOKEN=$ecret-1", "A_TOKEN=***"),
        ("", "--env=A_TOKEN=two words", "--env=A_TOKEN=***"),
        ("--env", "A=1,B_TOKEN=two,words,C=3", "A=1,B_TOKEN=***,C=3"),
        ("--env", "A_TOKEN=hunter22,C=3", "A_TOKEN=***"),
        ("-c", "srun --export=ALL,A_TOKEN=hunter22 app", "srun --export=ALL,A_TOKEN=*** app"),
        ("-c", "srun --export=ALL,A_TOKEN=$other app", "srun --export=ALL,A_TOKEN=$other app"),
        ("--server", "A_TOKEN=hunter22 app -p 1", "A_TOKEN=*** app -p 1"),
        ("", "--server=A_TOKEN=hunter22 app", "--server=A_TOKEN=*** app"),
        ("--server", "A_TOKEN='two words' app", "A_TOKEN='***' app"),
        ("--server", r"A_TOKEN=two\ words app", "A_TOKEN=*** app"),
        ("--server", "A_TOKEN='never closed", "A_TOKEN=***"),
        ("--server", "FI_MR_KEY=1 app -p 1", "FI_MR_KEY=1 app -p 1"),
        ("--client", "sh -c 'true;A_TOKEN=hunter22; app'", "sh -c 'true;A_TOKEN=***; app'"),
        ("--task", "build --env 'A_TOKEN=two words'", "build --env 'A_TOKEN=***'"),
        ("-ec", 'A_TOKEN="$(cat file)" B_KEY=$other', 'A_TOKEN="$(cat file)" B_KEY=$other'),
        ("-ec", "# it's\nA_TOKEN=hunter22 app", "# it's\nA_TOKEN=*** app"),
    ],
)
def test_only_the_value_in_a_flag_is_masked(flag, word, masked):
    secrets = Secrets()
    secrets.learn_from_words([flag, word])
    assert secrets.mask(word) == masked


def knowing(**env):
    secrets = Secrets()
    secrets.learn(env)
    return secrets


@pytest.mark.parametrize(
    "name",
    [
        *("SLURM_JWT", "NEXUS_PSW", "SMTP_PASS", "GPG_PASSPHRASE", "KEYPASSPHRASE", "SSHPASS"),
        *("MYSQL_PWD", "ADMIN_PW", "AUTH", "NPM_AUTH", "DOCKER_AUTH_CONFIG", "GIT_CREDS"),
    ],
)
def test_common_names_are_secret_in_the_environment_and_in_a_log(name):
    assert knowing(**{name: "made1up2value"}).mask("is made1up2value") == "is ***"
    assert Secrets().mask_log(f"+ {name}=made1up2value make") == f"+ {name}=*** make"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("PWD", "/home/ci1"), ("OLDPWD", "/home/ci1"), ("START_PWD", "/home/ci1")),
        *(("TESTS_PASS", "100000"), ("TESTS_PASS", "1000/1000"), ("PASS_RATE", "high99x")),
        *(("CACHE_BYPASS", "made1up2"), ("COMPASS", "made1up2"), ("GIT_ASKPASS", "/bin/ask1")),
        *(("SMTP_AUTH", "kerberos"), ("SSH_AUTH_SOCK", "/tmp/a.1"), ("GIT_AUTHOR", "made1up2")),
    ],
)
def test_names_that_only_look_secret_are_not(name, value):
    text = f"{name}={value} and {value}"
    assert knowing(**{name: value}).mask_log(text) == text


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("app --password={} -v", "x"),
        ("app --password {} -v", "horses"),
        ("app --db-password '{}' -v", "two words"),
        ("app '--password={}' -v", "two words"),
        ('app --token="{}"', "two words"),
        ("app -token {}", "horses"),
        ("sh -c 'app --api-key {}'", "horses"),
        ("curl -H 'Authorization: Bearer {}' url", "horses"),
        ("> authorization: basic {}\r\n", "dXNlcjpwdw=="),
        ('{{"Authorization": "Bearer {}"}}', "a.b-c_d1"),
        ("sent Bearer {}", "made1up2value"),
        ("curl -H 'X-SLURM-USER-TOKEN:{}' url", "horses"),
        ('<error message="app --token={}" type="x"/>', "horses"),
    ],
)
def test_options_and_headers_are_masked(template, secret):
    text, masked = template.format(secret), template.format("***")
    assert Secrets().mask(text) == Secrets().mask_log(text) == Secrets().mask(masked) == masked
    assert Secrets().mask_bytes(text.encode()).decode() == template.format("*" * len(secret))


@pytest.mark.parametrize(
    "text",
    [
        'app --password "$PW" --token=$TOKEN --token-file /a/b --password --verbose',
        "make --jobserver-auth=3,4 --no-password db --bypass cache",
        "--token is required; a two-pass build; first-pass: slow; Authorization: failed",
        "curl -H 'Authorization: Bearer $TOKEN'",
    ],
)
def test_options_and_headers_without_a_secret_stay(text):
    assert Secrets().mask_log(text) == text


@pytest.mark.parametrize(
    "words",
    [
        ["--command", "app --password horses -v"],
        ["--command=app --password=horses"],
        ["--arg=--password", "--arg=horses"],
        ["--arg", "--password", "--arg", "horses"],
        ["-ec", "curl -H 'Authorization: Bearer horses' url"],
    ],
)
def test_the_value_of_an_option_is_masked_wherever_it_is_printed(words):
    secrets = Secrets()
    secrets.learn_from_words(words)
    assert secrets.mask("got horses -v url") == "got *** -v url"


def test_an_ordinary_word_stays_in_names_and_nowhere_else():
    secrets = knowing(DB_PASSWORD="sockets")
    assert secrets.mask_name("fabtests(gcc-sockets)") == "fabtests(gcc-sockets)"
    assert knowing(MR_KEY="1048576").mask_name("bw[1048576]") == "bw[1048576]"
    assert "sockets" not in secrets.mask_name("login db_password=sockets")
    log = "[ RUN      ] net.sockets\nlogin with {}\n[  FAILED  ] net.sockets (1 ms)\n"
    assert secrets.mask_log(log.format("sockets")) == log.format("***")
    flags = {"provider": "sockets", "command": "./sockets -p sockets", "env": ["A=sockets"]}
    assert secrets.mask_all(flags) == {**flags, "command": "./sockets -p ***", "env": ["A=***"]}


@pytest.mark.parametrize("name", ["login[{}]", "app --token={}", "get https://me:{}@host/"])
def test_names_that_differ_only_in_a_secret_stay_apart(name):
    secrets = knowing(A_TOKEN="made1up2first", B_TOKEN="made1up2second")
    first, second = (secrets.mask_name(name.format(f"made1up2{n}")) for n in ("first", "second"))
    assert first != second and "made1up2" not in first + second
    assert secrets.mask_name(first) == secrets.mask(first) == first


def test_a_test_keeps_its_name_and_runs_again_whatever_the_variables_hold(ws):
    ws.write("pingpong", "#!/bin/sh\necho login $DB_PASS; test -e fixed\n", 0o755)
    ws.env["DB_PASS"] = "pingpong"
    ws.run("run-loopback-app", "--command", "./pingpong", code=1)
    assert "login ********" in ws.only_case()["outputs"][0]["excerpt"]
    ws.write("fixed", "")
    ws.run("rerun-failed")
    ((name, outcome),) = ws.outcomes().items()
    assert name.startswith("pingpong") and outcome == "passed"
