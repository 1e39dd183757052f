"""What counts as a secret, and what must be left as it is."""

import base64
import json
import string
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duly.model.secrets import is_secret, masked, scrub, secrets_in
from duly.model.secrets.screening import may_hold_secret

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

SECRET_NAMES = """
    password passwords dbpassword PGPASSWORD db_passwd password1 new_password password_hash
    password_confirmation passwordhash pass db_pass dbpass pwd passphrase client_secret secrets
    clientsecret secret_key secretkey SECRET_KEY_BASE X-Api-Key apiKey APIKey APIKEY api_keys
    aws_secret_access_key private_key AccountKey token tokens accessToken authtoken id_token
    refresh_tokens X-Auth-Token auth Authorization Proxy-Authorization Set-Cookie cookies jwt cvv
    pin otp_code card_number credentials passwords_by_id password_reset_url user[password]
"""
PLAIN_NAMES = """
    pass_id token_count secretary secretariat passenger passport bypass compass author authority
    max_tokens input_tokens tokenizer token_type tokenId token_ids token_expires_at token_expiry
    token_ttl token_url secret_name secret_arn api_key_id access_key_id password_length
    password_changed_at password_file passwordless has_password auth_method credential_id key
    idempotency_key public_key shipping spinner pinned cookie_consent pass_rate
"""

# Each hides what stands between the guillemets, and nothing else.
HIDDEN = [
    "https://x/send?user=bob&password=«Pw777»",
    "GET https://x/send?token=«Pw777»&page=2 failed",
    "('https://x/send?api_key=«Pw777»')",
    "https://b.s3.aws/f?X-Amz-Expires=60&X-Amz-Credential=«AK%2F1»&X-Amz-Signature=«f00d»",
    "https://a.blob.net/f?sv=2024&sig=«ab%2Bcd%3D»",
    "https://maps.example/api?key=«AIzaSyA1234567890abcdef»&q=x",
    "https://x/cb#access_token=«Pw777»&state=1",
    "https://x/?next=https%3A%2F%2Fy%3Ftoken%3D«Pw777»%26a%3D1",
    "user%5Bpassword%5D=«Pw777»&user[password]=«Pw778»&remember=1",
    "postgres://bob:«ab/cd»@db/x",
    "postgres://first.last:«12/cd»@db/x",
    "postgres://bob:«a@b.c/d»@db/x",
    "https://x/?password=«(a,b:1;c=2)x»&page=2",
    "db.password: «hunter»",
    "postgres://bob@corp.com:«Pw999»@db/x",
    "postgres://bob:«p@s/s?w#d:1»@db:5432/x?application_name=a@b",
    "postgres://bob:«two words»@db/x",
    "redis://:«Pw777»@cache,redis://:«Pw778»@other",
    "https://bob:«Pw777»@x.com/users/ada@corp.com",
    "https://«ghp_abc123»@github.com/a/b",
    "https://«sk_live_1»:@api.example.com",
    r"https:\/\/bob:«Pw777»@x\/y",
    "bob:«Pw777»@tcp(db:3306)/shop",
    "host=db password=«Pw123»",
    "host=db password=«Pw;1&2,3» port=5432",
    r"host=db password = '«it\'s a pw»' port=5432",
    "Server=db;Uid=bob;Pwd=«Pw123»;Database=x",
    "Server=db;PWD=«{a;b}}c}»;Database=x",
    "Server=db;Password=«two words»;Database=x",
    "Server=db;Password=«two words»",
    'Server=db;Password="«a""b»";Database=x',
    "AccountName=a;AccountKey=«YWJj+/==»;EndpointSuffix=core",
    "user: bob\npassword: «correct horse»\nport: 1",
    "login failed, password: «Pw123» was refused",
    "API key: «Pw123»",
    "Host: x\r\nX-Api-Key: «Pw123»\r\nAccept: */*",
    r"b'GET / HTTP/1.1\r\nX-Api-Key: «Pw123»\r\nAccept: */*'",
    "Cookie: «a=1; sid=Pw123»\nAccept: */*",
    'Authorization: «Digest username="bob", response="f00d"»',
    "curl -H 'Authorization: Bearer «abcdef»' -u bob:«Pw123» https://x",
    "sent Bearer «abc.DEF-123». Then Basic «Ym9iOlB3MTIz»",
    "tool --password «Pw123» --token=«Pw124» --verbose",
    "PGPASSWORD=«Pw123» psql -p 5432",
    "mysql -u bob -p«Pw123» shop",
    "Command '['tool', '--api-key', '«Pw123»', 'go']' returned 1",
    "Login(user='bob', password='«Pw 123»', token=b'«x»')",
    "{'user': 'bob', 'password': \"«it's»\", 'pin': «1234»}",
    "get(url, auth=«('bob', 'Pw)123')», timeout=3)",
    '{"credentials": «{"a": ["Pw}123"]}», "id": 1}',
    r"""'{"password": "«a\\": b»", "token": "«c\\\\»", "pin": "«d»"}'""",
    '{:password=>"«Pw123»"}',
    r'{"body": "{\"password\": \"«Pw\\\"123»\", \"id\": 1}"}',
    '[["Accept", "*/*"], ["Authorization", "«Bearer abc»"]]',
    "[(b'x-api-key', b'«Pw123»')]",
    '[{"name": "DB_PASSWORD", "value": "«Pw123»"}, {"name": "HOST", "value": "db"}]',
    '[{"value": "db", "name": "HOST"}, {"value": "«Pw123»", "name": "DB_PASSWORD"}]',
    "<user>bob</user><password>«Pw123»</password>",
    "-----BEGIN RSA PRIVATE KEY-----«\nMIIE\nabcd\n»-----END RSA PRIVATE KEY-----",
    "bad «eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln» here",
    "password: «hunter2»",
    "pass: «hunter»",
    "smtp:\n  pass: «correct horse»\n  auth: «plain words»",
    "ValueError: password: «hunter»",
    "Wrong password: «swordfish»",
    "Could not log in with password: «swordfish» as bob",
    "user: bob token: «abcdef»",
    "sent X-Api-Key: «abcdef» twice",
    "Failed to refresh token: «abc123»",
    "Failed to refresh token: «xKqPzLmNw»",
    "Bad token: «qwxzrtyuklpmnbvcdfgh», bad token: «QWXZRTYUKLPMNBVCDFGH»",
    "the card's cvv: «123»",
    "jdbc:oracle:thin:scott/«Pw777»@db",
    "jdbc:oracle:thin:scott/«P@w/777»@//db:1521/orcl",
    "sqlplus scott/«Pw777»@db:1521/orcl",
    "CREATE USER bob WITH PASSWORD '«Pw''777»' LOGIN",
    r"""('alter role "bob" password \'«Pw777»\'',)""",
    "CREATE USER 'bob'@'%' IDENTIFIED BY '«Pw777»';",
    "ALTER USER bob IDENTIFIED WITH caching_sha2_password BY '«Pw777»'",
    "ALTER USER bob IDENTIFIED BY «Pw777» ACCOUNT UNLOCK",
    "https://maps.example/api?key=«AIzaPw777»",
    "https://maps.example/api?q=x&key=«qWxZrTyUkLpMnBvCdFgH»",
    "host=db password=«ab;Pw777» user=x",
    "host=db password=«ab;c=Pw777&d=1»",
    "password=«ab;Pw777» dbname=x",
    "tokens=«abc123» token=«1500»",
    '  File "a.py", line 1, in f\n    login(token=token, password="«Pw123»")\nE: token=«Pw124»',
]
ORDINARY = [
    "https://example.com:8443/a/b?page=2&to=bob@corp.com#top",
    "https://medium.com/@bob and http://localhost:8000/@bob and http://[::1]:80/a@b",
    "https://x/get?key=photos/2027/a.jpg&code=US&token_type=bearer&pass_id=7&password=&a=1",
    "postgres://bob@db:5432/x?application_name=a@b ssh://git@github.com/a/b",
    "https://auth:8443/login and auth.internal:443 and auth.py:12",
    "mailto:bob@corp.com, to:ada@corp.com, see http://x.com and write to bob@corp.com",
    '{"url":"http://db:5432","by":"bob@corp.com"}',
    "The secretary: Ada. token_count=12 pass_id: 7 max_tokens=100",
    "The bearer of bad news has the Basic plan. Basic authentication failed.",
    "Bearer token is missing",
    "Reset your password: click the link",
    "Invalid token: expired",
    'InvalidPassword: password authentication failed for user "bob"',
    "KeyError: 'token'",
    "RuntimeError: Could not load credentials: revoked",
    "Could not load credentials: AccessDenied",
    "Could not load credentials: [Errno 2] No such file",
    "Could not load the API key: throttled",
    "Could not change password: locked",
    "Failed to refresh token: HTTP 503",
    "Failed to refresh access_token: invalid_grant",
    "Failed to refresh token: 503 Service Unavailable",
    "Failed to refresh token: ConnectionError('refused')",
    "Unexpected token: < in JSON",
    "Reset password: email sent to bob",
    "first pass: 12 images, second pass: 1200 images",
    "pass: 10 fail: 2",
    "auth: user not found",
    "RuntimeError: auth: user not found",
    "tokens=512 cost=3 {'tokens': 1500} tokens: 20000",
    "{'prompt': 'Enter password ', 'x': 'a row is identified by its id'}",
    "https://x/get?key=CustomerInvoiceSummary library/nginx@sha256:1234abcd",
    "The latest is shop.rotate_token: ValueError: boom",
    "The stored arguments don't fit shop.reset_password: argument 'x' is missing",
    "shop.auth.Denied: Nope",
    "PasswordTooShort: Give eight letters",
    "TokenError: Something broke",
    "Login(password=None, auth=False) if token == other",
    "host=db password= port=5432",
    "mkdir -p out && ls -a && docker run -u 1000:1000 -p 80:80 x; mysql -p shop",
    "psql --no-password shop",
    "columns ['password', 'email'] and ['id', 'token', 'created']",
    '  File "a.py", line 1, in f\n    token = fetch(password=self.password)\nValueError',
]


def test_a_name_is_judged_by_its_whole_words():
    assert [name for name in SECRET_NAMES.split() if not is_secret(name)] == []
    assert [name for name in PLAIN_NAMES.split() if is_secret(name)] == []


@pytest.mark.parametrize("marked", HIDDEN)
def test_a_secret_in_text_is_masked_and_the_rest_stays(marked):
    parts = marked.replace("»", "«").split("«")
    expected = "***".join(parts[::2])
    assert scrub("".join(parts)) == expected
    assert scrub(expected) == expected


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_stays_as_it_is(text):
    assert scrub(text) == text
    assert secrets_in(json.dumps({"text": text}).encode()) == ()


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ([["Authorization", "x"], ["Accept", "y"]], [["Authorization", "***"], ["Accept", "y"]]),
        ({"Value": "x", "Name": "DB_PASSWORD"}, {"Value": "***", "Name": "DB_PASSWORD"}),
        (["run", "--token", "x", "go"], ["run", "--token", "***", "go"]),
        ({"redis://:x@cache": 1}, {"redis://:***@cache": 1}),
        ({"name": "token_count", "value": 3}, {"name": "token_count", "value": 3}),
        (["password", "email"], ["password", "email"]),
        ({"tokens": 1500, "token": 1500}, {"tokens": 1500, "token": "***"}),
        ({"tokens": {"input": 12, "output": 3}}, {"tokens": {"input": 12, "output": 3}}),
        ({"tokens": ["abc"]}, {"tokens": "***"}),
    ],
)
def test_pairs_and_labelled_values_are_masked(value, shown):
    assert masked(value) == shown


@pytest.mark.parametrize(
    ("argument", "quoted"),
    [
        ("postgres://bob:p%40ss%2F1@db/x", "p@ss/1"),
        ("postgres://bob:Pw777/cd@db/x", "Pw777"),
        ("postgres://bob:Pw777#cd@db/x", "Pw777"),
        ("postgres://bob:ab@Pw777@db/x", "Pw777"),
        ("postgres://bob:ab@Pw777/cd@db/x", "pw777"),
        ("postgres://bob:ab/cd/ef@db/x", "cd/ef"),
        ("postgres://bob:ab?Pw%21777@db/x", "Pw!777"),
        (base64.b64encode(b'{"password": "Pw777"}').decode(), "Pw777"),
        ("Server=db;PWD={a;b}}c};Database=x", "a;b}c"),
        (r"host=db password='it\'s me'", "it's me"),
        ("password=[Pw123 host=db", "[Pw123"),
        ("get(auth=('bob', 'Pw123'))", "Pw123"),
        ({"Authorization": "Bearer abcdef"}, "abcdef"),
        ({"Authorization": "Basic " + base64.b64encode(b"bob:Pw123").decode()}, "Pw123"),
        ({"Cookie": "theme=dark; sid=0123456789"}, "0123456789"),
        (["mysql", "-pPw123"], "Pw123"),
        ({"pin": 123456}, "123456"),
        ({"token": string.ascii_letters}, string.ascii_letters[:24]),
        ([{"token": f"secret-{n:05}"} for n in range(3000)], "secret-00000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_secret_inside_an_argument_is_masked_where_it_is_quoted_bare(argument, quoted):
    secrets = secrets_in(json.dumps({"argument": argument}).encode())
    assert scrub(f"refused {quoted} at db", secrets) == "refused *** at db"


@pytest.mark.parametrize("others", [0, 100])
def test_a_numeric_secret_matches_only_a_whole_number(others):
    arguments = {"pin": 1500, "tokens": 2500, "secrets": [f"key-{n}" for n in range(others)]}
    secrets = secrets_in(json.dumps(arguments).encode())
    ordinary = "order 15001, 21500 and 0.1500 used 2500"
    assert scrub(f"{ordinary} for 1500.", secrets) == f"{ordinary} for ***."


def test_a_word_from_a_secret_argument_is_masked_even_in_prose():
    secrets = secrets_in(b'{"credentials": "revoked"}')
    assert scrub("Could not load credentials: revoked", secrets).endswith(": ***")


def test_bytes_that_hold_a_secret_are_not_shown_in_base_64():
    body, plain = (base64.b64encode(it).decode() for it in (b'{"pin": 123}', b'{"id": 123}'))
    assert masked({"body": body, "plain": plain}) == {"body": "***", "plain": plain}


def test_arguments_that_cannot_be_read_still_give_up_their_secrets():
    assert "Pw123" in secrets_in(b'\xff{"password": "Pw123"')
    assert "Pw123" in secrets_in(b"[" * 5000 + b'{"password": "Pw123"}' + b"]" * 5000)


CARRIERS = [
    lambda name, secret: {name: secret},
    lambda name, secret: [["Accept", "*/*"], [name, secret]],
    lambda name, secret: {"name": name, "value": secret},
    lambda name, secret: {"value": secret, "name": name},
    lambda name, secret: ["tool", f"--{name}", secret],
    lambda name, secret: f"https://x/send?user=bob&{name}={quote(secret, safe='')}&page=2",
    lambda name, secret: f"postgres://bob@corp.com:{quote(secret, safe='/@:!$')}@db/x",
    lambda name, secret: f"Login(user='bob', {name}={secret!r})",
    lambda name, secret: f"Server=db;{name}={{{secret.replace('}', '}}')}}};Database=x",
]
WRAPPERS = [json.dumps, lambda it: {"body": it}, lambda it: [1, it, 2], lambda it: json.dumps([it])]


@seeded
@given(
    st.sampled_from(["password", "client_secret", "X-Api-Key", "accessToken", "dbpassword"]),
    st.text(string.ascii_letters + string.digits + string.punctuation + " é", max_size=12),
    st.sampled_from(CARRIERS),
    st.lists(st.sampled_from(WRAPPERS), max_size=5),
)
def test_no_nesting_lets_a_secret_out(name, middle, carrier, wrappers):
    secret = f"Zq7{middle}Xj9"
    value = carrier(name, secret)
    for wrap in wrappers:
        value = wrap(value)
    arguments = {"order": "A-1042", "data": value}
    secrets = secrets_in(json.dumps(arguments).encode())
    shown = [
        json.dumps(masked(arguments, secrets)),
        scrub(f"A-1042 failed with {value!r}", secrets),
        scrub(f"A-1042 was refused: {secret} ({secret!r})", secrets),
    ]
    assert [text for text in shown if "Zq7" in text or "Xj9" in text or "A-1042" not in text] == []


@seeded
@given(st.lists(st.sampled_from([*" ".join(HIDDEN).split(), *"\\\"'([{}])=:@\n"])).map("".join))
def test_no_text_makes_masking_fail(text):
    assert scrub(f"A-1042\n{text}", secrets_in(text.encode())).startswith("A-1042\n")


HOSTILE = [
    *("a", "\\", '"', " ", "@", "a:", "://", "://a:", "://a:b@", "://a:1/?", "eyJ", "?key="),
    *("token", "token=", 'token="a', "token=(", "token={", "token: a ", "token=\\", "<token>"),
    *("('token',\"a", "name:token,value:", "value:(name:token ", "Basic ", "mysql -p", "curl -u "),
    *("a token: a", "pass: 1 ", "a=b pwd=a;", "password 'a", "IDENTIFIED BY ", "jdbc:oracle:a:a/"),
    *(" a/a", "Vm0w", "a token: Aa", "?key=Aa"),
    *('  File "\n    token=a', "-----BEGIN PRIVATE KEY-----", "--token a", 'cookie:="'),
]


@pytest.mark.slow
@pytest.mark.parametrize("unit", HOSTILE)
def test_a_megabyte_of_hostile_text_is_masked_to_its_end(unit):
    """Work that grew with the square of the size would take hours, and meet the time-out."""
    text = "token @ " + unit * (2**20 // len(unit)) + "\n password=Pw123"
    assert "Pw123" not in scrub(text, secrets_in(json.dumps({"text": text}).encode()))


PLACES = [
    *WRAPPERS,
    lambda it: {str(it): "Pw777"},
    lambda it: [it, "Pw777"],
    lambda it: {"name": it, "value": "Pw777"},
    lambda it: ["ends in \\", 'a " mark', it],
    lambda it: base64.b64encode(str(it).encode()).decode(),
    lambda it: json.dumps(it, indent=1),
    lambda it: str(it).split(),
]
TEXTS = [it.replace("«", "").replace("»", "") for it in [*HIDDEN, *ORDINARY]]
NAMES = [*SECRET_NAMES.split(), "the old admin password", "x" * 200 + " token"]


@pytest.mark.parametrize("outer", PLACES)
def test_the_quick_test_passes_nothing_that_masking_would_change(outer):
    for inner in [str, *PLACES]:
        for text in [*TEXTS, *NAMES]:
            data = json.dumps(value := {"it": outer(inner(text))}).encode()
            if not may_hold_secret(data):
                assert masked(value, secrets_in(data)) == value
