"""Made-up secrets and tokens, built at run time so that the repository holds nothing like a real one."""

import base64
import random
import string

ALNUM = string.ascii_letters + string.digits
WORD = ALNUM + "-_"
HEX = "0123456789abcdef"


def noise(rng, length, alphabet=ALNUM):
    return "".join(rng.choices(alphabet, k=length))


_rng = random.Random(1)
KEY = "made" + noise(_rng, 28)
AWKWARD = "a+b/" + noise(_rng, 12) + ' &"é\\=<:%'  # needs escaping everywhere
SECRETS = {"KEY": KEY, "AWKWARD": AWKWARD}


def private_key(rng, kind="RSA "):
    material = base64.encodebytes(rng.randbytes(600)).decode()
    return f"-----BEGIN {kind}PRIVATE KEY-----\n{material}-----END {kind}PRIVATE KEY-----\n"


def all_tokens(rng):
    """(detector, text) for each vendor's format, written without reference to the detectors' table."""

    def each(detector, prefixes, length, alphabet=ALNUM):
        return [(detector, prefix + noise(rng, length, alphabet)) for prefix in prefixes.split()]

    def n(length, alphabet=ALNUM):
        return noise(rng, length, alphabet)

    digits, upper, b64 = string.digits, string.ascii_uppercase + "234567", ALNUM + "+/"
    return [
        *each("github_token", "ghp_ gho_ ghu_ ghs_ ghr_", 36),
        ("github_token", f"github_pat_{n(22)}_{n(59)}"),
        *each("gitlab_token", "glpat- gloas- gldt- glrt- glcbt- glptt- glagent-", 20, WORD),
        *each("gitlab_token", "glrtr- glft- glimt- glsoat- glffct- glwt- GR1348941", 20, WORD),
        ("gitlab_token", f"glpat-{n(27, WORD)}.01.{n(9)}"),
        *each("npm_token", "npm_", 36),
        *each("pypi_token", "pypi-", 150, WORD),
        *each("crates_token", "cio", 32),
        *each("rubygems_token", "rubygems_", 48, HEX),
        ("aws_secret_key", f"aws_secret_access_key = {n(40, b64)}"),
        ("aws_secret_key", f'"SecretAccessKey": "{n(40, b64)}"'),
        ("aws_secret_key", f"AKIA{n(16, upper)},{n(40, b64)}"),
        *each("aws_bedrock_key", "ABSK bedrock-api-key-", 120, b64),
        *each("google_api_key", "AIza", 35, WORD),
        *each("google_oauth_token", "ya29.", 120, WORD),
        *each("anthropic_key", "sk-ant-api03-", 95, WORD),
        *each("openai_key", "sk-proj- sk-svcacct- sk-admin-", 150, WORD),
        ("openai_key", f"sk-{n(20)}T3BlbkFJ{n(20)}"),
        *each("huggingface_token", "hf_", 34, string.ascii_letters),
        *each("replicate_token", "r8_", 37),
        *each("perplexity_key", "pplx-", 48),
        *each("stripe_key", "sk_live_ sk_test_ rk_live_ rk_test_ whsec_", 24),
        *[
            ("slack_token", f"{p}-{n(12, digits)}-{n(13, digits)}-{n(24)}")
            for p in ("xoxb", "xoxp", "xapp", "xoxe", "xwfp")
        ],
        ("sendgrid_key", f"SG.{n(22, WORD)}.{n(43, WORD)}"),
        *each("shopify_token", "shpat_ shpca_ shppa_ shpss_", 32, HEX),
        *each("cloudflare_token", "cfk_ cfut_ cfat_", 48),
        *each("digitalocean_token", "dop_v1_ doo_v1_", 64, HEX),
        *each("heroku_key", "HRKU-", 60, WORD),
        *each("fly_token", "fo1_ fm2_", 43, WORD),
        ("grafana_token", f"glsa_{n(32)}_{n(8, HEX)}"),
        *each("doppler_token", "dp.pt. dp.st. dp.st.dev. dp.sa. dp.ct. dp.said. dp.scim. dp.audit.", 40),
        *each("sentry_token", "sntryu_ sntrys_ sntrya_ sntryi_", 64, HEX),
        *each("supabase_key", "sb_secret_", 31, WORD),
        *each("vault_token", "hvs. hvb. hvr.", 90, WORD),
        *each("onepassword_token", "ops_eyJ", 250, b64),
        *each("pulumi_token", "pul-", 40, HEX),
        *each("docker_token", "dckr_pat_ dckr_oat_", 27, WORD),
        *each("notion_token", "ntn_", 46),
        *each("linear_key", "lin_api_", 40),
        ("postman_key", f"PMAK-{n(24, HEX)}-{n(34, HEX)}"),
        *each("databricks_token", "dapi", 32, HEX),
        *each("planetscale_token", "pscale_tkn_ pscale_pw_", 43, WORD),
        *each("age_key", "AGE-SECRET-KEY-1 AGE-SECRET-KEY-PQ-1", 58, upper),
        *[("private_key", private_key(rng, kind)) for kind in ("", "RSA ", "EC ", "OPENSSH ")],
        ("private_key", private_key(rng).replace("\n", "\\n")),
        ("private_key", private_key(rng, "PGP ").replace("KEY-----\n", "KEY BLOCK-----\nVersion: 2\n\n")),
        *[
            ("database_url", f"{s}://app:{n(20)}@db.internal/main")
            for s in ("postgres", "mongodb+srv", "mysql")
        ],
    ]


TOKEN = "ghp_" + noise(_rng, 36)
