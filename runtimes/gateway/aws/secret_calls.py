"""The calls whose answer is a working AWS key or login, which the sandbox could use without the gateway."""

import re
from urllib.parse import unquote, unquote_plus

# The whole form of such a call is read, to find its action.
FORM_SERVICES = ("sts", "iam")
# STS gains new ways to get keys, so all else there is refused.
_HARMLESS_STS = {"GetCallerIdentity", "GetAccessKeyInfo", "DecodeAuthorizationMessage"}
# By the name in the signature's scope. These calls name their action in a form, a header or the path.
_ACTIONS = {
    "iam": (
        *("CreateAccessKey", "CreateLoginProfile", "UpdateLoginProfile"),
        *("CreateServiceSpecificCredential", "ResetServiceSpecificCredential"),
    ),
    "cloudwatch": ("GetSpaceCredentialsForOrganization", "GetSpaceDataAccess"),
    "codepipeline": ("GetJobDetails", "GetThirdPartyJobDetails", "PollForJobs"),
    "cognito-identity": ("GetCredentialsForIdentity", "GetOpenIdTokenForDeveloperIdentity"),
    "ecr": ("GetAuthorizationToken",),
    "ecr-public": ("GetAuthorizationToken",),
    "gamelift": ("CreateBuild", "GetComputeAccess", "RequestUploadCredentials"),
    "lakeformation": (
        *("AssumeDecoratedRoleWithSAML", "GetTemporaryDataLocationCredentials"),
        *("GetTemporaryGlueFunctionCredentials", "GetTemporaryGluePartitionCredentials"),
        "GetTemporaryGlueTableCredentials",
    ),
    "lightsail": ("CreateBucketAccessKey",),
    "ssm": ("GetAccessToken",),
}
# These are known by their path, which is followed by `?` and the name of each parameter.
_ROUTES = {
    "account-access:GetRoleCredentials": r"/credentials\b",
    "codeartifact:GetAuthorizationToken": r"/authorization-token\b",
    "datazone:GetConnection": r"\?withSecret\b",
    "datazone:GetEnvironmentCredentials": r"/credentials\b",
    "deadline:AssumeRole": r"/(read|fleet|user|queue)-roles\b",
    "eks-auth:AssumeRoleForPodIdentity": r"/assume-role-for-pod-identity\b",
    "s3:CreateSession": r"\?session(\?|$)",
    "s3:GetDataAccess": r"/accessgrantsinstance/+dataaccess\b",
    "s3:MinioAdmin": r"^/+minio/+admin/+v[0-9]",
    "signin:CreateOAuth2Token": r"/token\b",
}


def _parameters(query: str) -> list[tuple[str, str]]:
    pairs = (pair.partition("=") for pair in re.split("[&;]+", query))
    return [(unquote_plus(name).strip().lower(), value) for name, _, value in pairs]


def _actions(query: str) -> set[str]:
    return {unquote_plus(value) for name, value in _parameters(query) if name == "action"}


def found_in(service: str, target: str, amz_target: str, form: str) -> set[str]:
    """Each as `service:Action`. Wherever a server might look for the action, it is looked for here."""
    service = "s3" if service == "s3express" else service.lower()
    path, _, query = target.partition("?")
    path, actions = unquote(path), _actions(query) | _actions(form)
    words = set(re.findall(r"\w+", " ".join([path, amz_target, *actions]).lower()))
    found = {f"{service}:{action}" for action in _ACTIONS.get(service, ()) if action.lower() in words}
    # An S3 key may hold a question mark.
    route = "?".join([path.replace("?", "_"), *(name for name, _ in _parameters(query))])
    found |= {
        call
        for call, pattern in _ROUTES.items()
        if call.startswith(f"{service}:") and re.search(pattern, route, re.IGNORECASE)
    }
    # Other stores answer STS and IAM at their S3 address, some whatever the scope says.
    if service in ("sts", "s3"):
        asked = actions | ({amz_target.rpartition(".")[2]} if amz_target else set())
        found |= {f"sts:{action[:64]}" for action in asked - _HARMLESS_STS}
    unreadable = form and not (re.fullmatch(r"[!-~]+", form) and _actions(form))
    if service in FORM_SERVICES and (unreadable or not actions):
        found.add(f"{service}:UnknownAction")
    return found
