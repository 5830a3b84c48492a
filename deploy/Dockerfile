# The image for the Helm chart. Its files are also the root of every template that names no image, so add
# the programs that sandboxes are to have. After `scripts/package`:
#
#   docker build --file deploy/Dockerfile --tag REGISTRY/ravelin:VERSION target/packages
ARG BASE=debian:trixie-slim
FROM $BASE
ARG PACKAGES="ca-certificates curl git procps python3 sudo"
RUN apt-get update \
    && apt-get install --yes --no-install-recommends $PACKAGES \
    && rm -r /var/lib/apt/lists/*
COPY ravelin-*-linux-x86_64.tar.gz /tmp/ravelin.tar.gz
RUN tar -C /usr/local --strip-components 1 -xzf /tmp/ravelin.tar.gz \
    && rm /tmp/ravelin.tar.gz \
    && useradd --uid 10001 --user-group --home-dir /var/lib/ravelin --create-home ravelin
USER 10001:10001
ENV RAVELIN_HOME=/var/lib/ravelin/store
EXPOSE 3000
CMD ["ravelin", "serve", "--listen", "0.0.0.0:3000"]
