"""The shapes of vendors' tokens.

Vendors keep their prefixes and change the rest, so a shape is a prefix, a minimum length and a
body that is not an example. Checksums are not consulted: a failed one must not clear a token.
"""

from typing import NamedTuple

ALNUM = "A-Za-z0-9"
WORD = "A-Za-z0-9_-"
DOTTED = "A-Za-z0-9._-"
BASE64 = "A-Za-z0-9+/=_-"
HEX = "0-9a-f"


class Shape(NamedTuple):
    name: str
    prefixes: str
    alphabet: str
    shortest: int
    # The prefix also occurs in ordinary words, so it counts only at the start of one.
    weak: bool = False


SHAPES = (
    Shape("github_token", "ghp_ gho_ ghu_ ghs_ ghr_", ALNUM, 36),
    Shape("github_token", "ghs_", DOTTED, 36, weak=True),
    Shape("github_token", "github_pat_", "A-Za-z0-9_", 60),
    Shape("gitlab_token", "glpat- gloas- gldt- glrt- glcbt- glptt- glagent-", DOTTED, 20),
    Shape("gitlab_token", "glrtr- glft- glimt- glsoat- glffct- glwt- GR1348941", DOTTED, 20),
    Shape("npm_token", "npm_", ALNUM, 36),
    Shape("pypi_token", "pypi-", WORD, 85),
    Shape("crates_token", "cio", ALNUM, 32, weak=True),
    Shape("rubygems_token", "rubygems_", HEX, 48),
    Shape("aws_bedrock_key", "ABSK", BASE64, 60, weak=True),
    Shape("aws_bedrock_key", "bedrock-api-key-", BASE64, 60),
    Shape("google_api_key", "AIza", WORD, 35, weak=True),
    Shape("google_oauth_token", "ya29.", DOTTED, 30),
    Shape("anthropic_key", "sk-ant-", WORD, 40),
    Shape("openai_key", "sk-proj- sk-svcacct- sk-admin-", WORD, 40),
    Shape("huggingface_token", "hf_", ALNUM, 34, weak=True),
    Shape("replicate_token", "r8_", ALNUM, 37, weak=True),
    Shape("perplexity_key", "pplx-", ALNUM, 48),
    Shape("stripe_key", "sk_live_ sk_test_ rk_live_ rk_test_", ALNUM, 24),
    Shape("stripe_key", "whsec_", "A-Za-z0-9+/", 24),
    Shape("slack_token", "xoxb- xoxp- xapp- xoxe- xwfp-", "A-Za-z0-9-", 30),
    Shape("sendgrid_key", "SG.", DOTTED, 66, weak=True),
    Shape("shopify_token", "shpat_ shpca_ shppa_ shpss_", "0-9a-fA-F", 32),
    Shape("cloudflare_token", "cfk_ cfut_ cfat_", ALNUM, 40),
    Shape("digitalocean_token", "dop_v1_ doo_v1_ dor_v1_", HEX, 64),
    Shape("heroku_key", "HRKU-", WORD, 36),
    Shape("fly_token", "fo1_ fm2_", BASE64, 43, weak=True),
    Shape("grafana_token", "glsa_", "A-Za-z0-9_", 41),
    Shape("doppler_token", "dp.pt. dp.st. dp.sa. dp.ct. dp.said. dp.scim. dp.audit.", DOTTED, 40),
    Shape("sentry_token", "sntryu_ sntrys_ sntrya_ sntryi_", BASE64, 64),
    Shape("supabase_key", "sb_secret_", WORD, 31),
    Shape("vault_token", "hvs. hvb. hvr.", WORD, 24, weak=True),
    Shape("onepassword_token", "ops_eyJ", BASE64, 200),
    Shape("pulumi_token", "pul-", HEX, 40),
    Shape("docker_token", "dckr_pat_ dckr_oat_", WORD, 20),
    Shape("notion_token", "ntn_", ALNUM, 46),
    Shape("linear_key", "lin_api_", ALNUM, 40),
    Shape("postman_key", "PMAK-", "A-Za-z0-9-", 59),
    Shape("databricks_token", "dapi", HEX, 32, weak=True),
    Shape("planetscale_token", "pscale_tkn_ pscale_pw_", "A-Za-z0-9=._-", 32),
    Shape("age_key", "AGE-SECRET-KEY-1 AGE-SECRET-KEY-PQ-1", "A-Z0-9", 58),
)
