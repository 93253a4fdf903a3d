# The client, without the bundled server. docs/running.md shows how to use it.
FROM debian:trixie-slim AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv
COPY . /source
# The import fails the build if the native modules are missing, which pip alone would let pass.
RUN python3 -m venv /opt/evalkit \
    && /opt/evalkit/bin/pip install --no-cache-dir "/source[postgres]" \
    && /opt/evalkit/bin/python -c "import evalkit.load.transports._reader, evalkit.plugin._scan"

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /data --no-create-home evalkit \
    && install --directory --owner evalkit --group evalkit /data
COPY --from=build /opt/evalkit /opt/evalkit
ENV PATH=/opt/evalkit/bin:/usr/local/bin:/usr/bin:/bin HOME=/data
USER 10001
WORKDIR /data
# Runs go to /data/results/evalkit.db, and downloads to /data/.cache.
VOLUME /data
# As process 1, evalkit would not get a SIGTERM that came before it had set its handler.
ENTRYPOINT ["tini", "--", "evalkit"]
CMD ["--help"]
