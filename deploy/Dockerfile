# UNTESTED: this image has never been built. See docs/install.md.
#   docker build -f deploy/Dockerfile -t jumar .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/jumar --root /installed

FROM debian:bookworm-slim
# Certificates are for downloading models and images, ffmpeg is for video, and libheif is for HEIC.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates ffmpeg libheif-examples \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home jumar \
    && install -d -o jumar /cache
COPY --from=build /installed/bin/jumar /usr/local/bin/
USER 10001
WORKDIR /home/jumar
ENV HF_HOME=/cache
EXPOSE 8000
ENTRYPOINT ["jumar"]
CMD ["--help"]
