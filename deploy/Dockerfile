# Run this from the repository's root: docker build -f deploy/Dockerfile -t ksr:0.1.0 .
# BASE is any Debian image with Rust and a C compiler.
ARG BASE=rust:1.95-slim-bookworm
FROM ${BASE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends protobuf-compiler libprotobuf-dev libssl-dev pkg-config \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package ksr --bin ksr

# The image holds the program, the libraries that it links, and the public CA certificates.
RUN install -D target/release/ksr /image/usr/local/bin/ksr \
    && cp --parents --dereference $(ldd target/release/ksr | grep -o '/[^ ]*') \
        /etc/ssl/certs/ca-certificates.crt /image \
    && install -d -m 1777 /image/tmp

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
USER 65532:65532
EXPOSE 9191
ENTRYPOINT ["ksr"]
