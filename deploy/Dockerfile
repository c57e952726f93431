# Web, the worker and the node. From the top of a checkout:
#   docker build -f deploy/Dockerfile -t stockade .
ARG BASE=debian:12-slim

FROM ${BASE} AS runtime
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 skopeo tini \
        e2fsprogs mmdebstrap mount postgresql-client util-linux xfsprogs \
    && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
COPY requirements/scale.txt /source/requirements/
RUN python3 -m venv /opt/stockade \
    && /opt/stockade/bin/pip install --no-cache-dir --no-deps --require-hashes -r /source/requirements/scale.txt
COPY . /source
RUN /opt/stockade/bin/pip install --no-cache-dir --no-deps --no-build-isolation --no-index /source
# A mirror of gVisor's releases, or `none` for the distribution's package.
ARG STOCKADE_GVISOR_URL
RUN /opt/stockade/bin/python -m runtimes.drivers.gvisor /opt/gvisor

FROM runtime
COPY --from=build /opt/stockade /opt/stockade
COPY --from=build /opt/gvisor /usr/local/bin
RUN useradd --uid 10001 --user-group --home-dir /data stockade \
    && install --directory --owner stockade --group stockade /data /data/stockade /data/stockade/blobs
ENV PATH=/opt/stockade/bin:$PATH STOCKADE_DATA=/data/stockade STOCKADE_HOST=0.0.0.0 TMPDIR=/data
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["tini", "--", "stockade"]
CMD ["web"]
