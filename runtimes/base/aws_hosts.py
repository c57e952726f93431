"""Which names under amazonaws.com are AWS's own APIs.

Anyone can rent a name there, for a machine, a load balancer or an API Gateway stage, and read what it is
sent. So the forms that AWS itself answers are listed, and every other name is left out.
"""

import re

# In a credential's `hosts`, this stands for all of them.
ALL = "*.amazonaws.com"

REGION = r"[a-z]{2}(?:-gov)?-[a-z]+-[0-9]{1,2}"
# A machine's name has its address in it.
_SERVICE = r"(?!.*[0-9]-[0-9]+-[0-9])[a-z][a-z0-9-]*"
_DOTTED_SERVICE = (
    r"api\.(?:detective|ecr|ecr-public|iotwireless|mediatailor|pricing|sagemaker)"
    r"|(?:featurestore-runtime|metrics|runtime)\.sagemaker|(?:models|runtime)\.lex"
    r"|(?:data|data-ats|data\.jobs)\.iot|(?:metering|entitlement|catalog)\.marketplace"
    r"|streams\.dynamodb|(?:ingest|query)(?:-cell[0-9]+)?\.timestream"
    r"|[0-9]{12}\.(?:ddb|control-kinesis|data-kinesis)"
)
# A bucket's owner sees neither the signature nor the token. An Object Lambda's owner runs code on requests.
_S3 = r"(?:[a-z0-9.-]+\.)?(?:s3|s3-(?:fips|accelerate|accesspoint|control|external-1)|s3express-[a-z0-9-]+)"
_OWN = re.compile(
    rf"(?:{_SERVICE}|{_S3}(?:\.dualstack)?)(?:\.{REGION})?\.amazonaws\.com"
    rf"|(?:{_DOTTED_SERVICE})\.{REGION}\.amazonaws\.com"
    rf"|[a-z0-9.-]+\.s3-{REGION}\.amazonaws\.com"
    rf"|{_SERVICE}\.{REGION}\.api\.aws"
)


def is_own_api(host: str) -> bool:
    return bool(_OWN.fullmatch(host))
