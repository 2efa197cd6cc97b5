#!/bin/bash
# Pulling and pushing, against Debian's docker-registry on loopback.
# shellcheck disable=SC2317  # Checks are called through their names.
# shellcheck source=tests/commands/harness/images.sh
. /tmp/tests/harness/images.sh

HOST=127.0.0.1:5000

is_listening() {
    [[ $(ss -Hltn "sport = ${HOST#*:}") ]]
}

# serve [VARIABLE=VALUE...]
serve() {
    echo "{version: 0.1, storage: {filesystem: {rootdirectory: $PWD/data}}, http: {addr: '$HOST'}}" \
        >registry.yml
    env "$@" docker-registry serve registry.yml >registry.log 2>&1 &
    server=$!
    eventually is_listening
}

stop() {
    kill -KILL "$server"
    wait "$server" || true
}

# As the registry's manual does it, so the certificate calls itself an authority.
certify() {
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key \
        -addext subjectAltName=IP:127.0.0.1 -out cert 2>/dev/null
}

# issue NAME ADDRESS [OPTION...]: makes NAME.cert and NAME.key, self-signed unless an option says not.
issue() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj "/CN=$1" \
        -addext "subjectAltName=IP:$2" -keyout "$1.key" -out "$1.cert" "${@:3}" 2>/dev/null
}

requests() {
    grep -c "\"$1 /v2/.*/blobs/" registry.log || true
}

test_push_and_pull() { # as root
    two_images
    serve
    local pushed
    plyfs image import oci:oci:one one
    pushed=$(plyfs image export --json --tls-verify=false one "docker://$HOST/team/app:1" | jq -r .digest)
    same "$(id_at --tls-verify=false "docker://$HOST/team/app:1")" "$(id_at oci:oci:one)"
    skopeo copy -q --src-tls-verify=false "docker://$HOST/team/app:1" docker-archive:/dev/null
    same "$(requests PUT)" 3
    plyfs image export --tls-verify=false one "docker://$HOST/team/app:again"
    same "$(requests PUT)" 3

    skopeo copy -q --format v2s2 --dest-tls-verify=false oci:oci:two "docker://$HOST/two"
    local before
    before=$(requests GET)
    plyfs image import --tls-verify=false "docker://$HOST/two" two
    # The configuration, and the one layer that is new.
    same "$(requests GET)" $((before + 2))
    same "$(listed two '.layers | join(" ")')" "$(digest_of a.tar) $(digest_of c.tar)"
    rm -r store
    plyfs image import --tls-verify=false "docker://$HOST/team/app@$pushed" one
    same "$(listed one .id)" "$(id_at oci:oci:one)"

    exits 1 plyfs image import "docker://$HOST/two" two && said --tls-verify=false
    exits 1 plyfs image import --tls-verify=false "docker://$HOST/absent" x && said "manifest unknown"
    local c
    c=$(digest_of c.tar.gz | cut -d: -f2)
    printf '\377\377' | dd of="data/docker/registry/v2/blobs/sha256/${c::2}/$c/data" bs=1 seek=6 \
        conv=notrunc status=none
    exits 1 plyfs image import --tls-verify=false "docker://$HOST/two" two && said "layer 2" "wrong digest"
}

test_platforms() { # as root
    layer a f=native && layer b f=other
    tag oci all "$(index oci "$(manifest oci s390x b.tar)" "$(manifest oci "$NATIVE" a.tar)")"
    serve
    skopeo copy -q --all --dest-tls-verify=false oci:oci:all "docker://$HOST/all"
    plyfs image import --tls-verify=false "docker://$HOST/all" native
    same "$(listed native '.layers[]')" "$(digest_of a.tar)"
    plyfs image import --tls-verify=false --platform s390x "docker://$HOST/all" other
    same "$(listed other '.layers[]')" "$(digest_of b.tar)"
}

test_passwords_and_certificates() { # as root
    certify
    perl -e 'print "me:", crypt("se:cret", q($2b$04$) . "." x 22), "\n"' >passwords
    serve REGISTRY_HTTP_TLS_{KEY=key,CERTIFICATE=cert} REGISTRY_AUTH_HTPASSWD_{PATH=passwords,REALM=test}
    local image=docker://$HOST/app
    plyfs image import base app
    exits 1 plyfs image export app "$image" && said certificate --tls-verify=false
    exits 1 plyfs image export --tls-verify=false app "$image" && said "podman login"
    install -D cert "$HOME/.config/containers/certs.d/$HOST/ca.crt"
    exits 1 plyfs image import "$image" pulled && said "podman login"

    skopeo login --authfile auth.json -u me -p se:cret "$HOST"
    plyfs image export --authfile auth.json app "$image"
    REGISTRY_AUTH_FILE=auth.json plyfs image import "$image" pulled
    same "$(listed pulled .id)" "$(listed app .id)"
    install -D auth.json ~/.docker/config.json
    plyfs image import "$image" pulled

    echo "{\"auths\": {\"$HOST\": {\"auth\": \"$(printf me:wrong | base64)\"}}}" >~/.docker/config.json
    exits 1 plyfs image import "$image" pulled && said "valid password"
    echo "{\"auths\": {\"https://$HOST/v1/\": {}}, \"credsStore\": \"test\"}" >~/.docker/config.json
    printf '#!/bin/sh\ngrep -qx %s && echo %s\n' "$HOST" "'{\"Username\":\"me\",\"Secret\":\"se:cret\"}'" \
        >/tmp/bin/docker-credential-test
    chmod +x /tmp/bin/docker-credential-test
    plyfs image import "$image" pulled
}

# skopeo says which are good. openssl plays a registry that has no images.
test_certificates_are_judged_as_skopeo_does() { # as root
    # judged SHOWN LISTED [FAULT]
    judged() {
        install -D "$2.cert" "$HOME/.config/containers/certs.d/$HOST/ca.crt"
        openssl s_server -accept "$HOST" -cert "$1.cert" -key "$1.key" -HTTP >/dev/null 2>&1 &
        server=$!
        eventually is_listening
        exits 1 plyfs image import "docker://$HOST/app" app && said "${3:-404 Not Found}"
        skopeo inspect "docker://$HOST/app" 2>verdict && fail "there is no image"
        if [[ ${3:-} ]]; then contains "$(<verdict)" x509:; else contains "$(<verdict)" "manifest latest"; fi
        stop
    }
    mkdir -p v2/app/manifests
    printf 'HTTP/1.0 404 Not Found\r\n\r\n' >v2/app/manifests/latest
    issue own 127.0.0.1 && issue other 127.0.0.1
    issue issued 127.0.0.1 -CA own.cert -CAkey own.key -addext basicConstraints=CA:FALSE
    issue elsewhere 127.0.0.2
    issue client 127.0.0.1 -addext extendedKeyUsage=clientAuth
    openssl x509 -in own.cert -key own.key -days -1 -out old.cert && cp own.key old.key
    judged own own
    judged issued own
    judged issued issued
    judged own other "TLS failed"
    judged elsewhere elsewhere "not valid for name"
    judged client client Purpose
    judged old old Expired
}

test_a_client_certificate() { # as root
    issue server 127.0.0.1 && issue client 127.0.0.1
    serve REGISTRY_HTTP_TLS_{KEY=server.key,CERTIFICATE=server.cert,CLIENTCAS=[client.cert]}
    local folder=$HOME/.config/containers/certs.d/$HOST image=docker://$HOST/app
    plyfs image import base app
    install -D server.cert "$folder/ca.crt"
    exits 1 plyfs image export app "$image" && said "client certificate"
    cp client.cert "$folder"
    exits 1 plyfs image export app "$image" && said "needs its key" client.key
    cp client.key "$folder"
    plyfs image export app "$image"
    same "$(id_at "$image")" "$(listed app .id)"
    plyfs image import --tls-verify=false "$image" pulled
}

test_what_is_wrong_in_certs_d_is_named() { # as root
    local folder=$HOME/.config/containers/certs.d/$HOST
    mkdir -p "${folder%/*}" && ln -s "$folder" "$folder"
    exits 1 plyfs image import "docker://$HOST/app" app && said "$folder" "symbolic links"
    rm "$folder" && mkdir "$folder"
    printf -- '-----%s CERTIFICATE-----\n%s\n' BEGIN AAAA END '' >"$folder/ca.crt"
    exits 1 plyfs image import "docker://$HOST/app" app && said ca.crt damaged
    issue server 127.0.0.1
    serve REGISTRY_HTTP_TLS_{KEY=server.key,CERTIFICATE=server.cert}
    openssl x509 -in server.cert -outform DER -out "$folder/ca.crt"
    exits 1 plyfs image import "docker://$HOST/app" app && said "TLS failed" "ca.crt\" has no PEM"
}

# openssl plays the token server: it serves the file that is named as the request.
test_tokens() { # as root
    certify
    install -D cert "$HOME/.config/containers/certs.d/$HOST/ca.crt"
    encode() { basenc --base64url --wrap 0 | tr -d =; }
    local actions token image=docker://$HOST/app
    for actions in pull pull,push; do
        token=$(jq -nj --arg cert "$(sed '1d;$d' cert | tr -d '\n')" '{alg: "RS256", x5c: [$cert]}' | encode)
        token+=.$(jq -nj --arg actions "$actions" '{iss: "test", aud: "test", exp: 4e9,
            access: [{type: "repository", name: "app", actions: ($actions | split(","))}]}' | encode)
        token+=.$(printf %s "$token" | openssl dgst -sha256 -sign key | encode)
        echo "{\"token\": \"$token\"}" >"token?scope=repository%3Aapp%3A${actions/,/%2C}&service=test"
    done
    local settings=(REGISTRY_HTTP_TLS_{KEY=key,CERTIFICATE=cert}
        REGISTRY_AUTH_TOKEN_{SERVICE=test,ISSUER=test,ROOTCERTBUNDLE=cert})
    serve "${settings[@]}" REGISTRY_AUTH_TOKEN_REALM=https://127.0.0.1:5001/token
    openssl s_server -accept 127.0.0.1:5001 -cert cert -key key -WWW >/dev/null 2>&1 &
    HOST=:5001 eventually is_listening
    plyfs image import base app
    plyfs image export app "$image"
    plyfs image import --store other "$image" pulled
    same "$(PLYFS_STORE=other listed pulled .id)" "$(listed app .id)"

    stop
    serve "${settings[@]}" REGISTRY_AUTH_TOKEN_REALM=http://127.0.0.1:5001/token
    echo "{\"auths\": {\"$HOST\": {\"auth\": \"$(printf me:secret | base64)\"}}}" >auth.json
    exits 1 plyfs image import --authfile auth.json "$image" pulled && said "token server has no TLS"
    echo "{\"auths\": {\"$HOST\": {\"identitytoken\": \"secret\"}}}" >auth.json
    exits 1 plyfs image import --authfile auth.json "$image" pulled && said "token server has no TLS"
}

test_a_pull_outlives_a_restart_of_the_registry() { # as root
    mkdir big && head -c 8M /dev/urandom >big/file && tar -C big -cf big.tar .
    image oci big big.tar
    serve
    skopeo copy -q --dest-tls-verify=false oci:oci:big "docker://$HOST/big"
    # A slow link, so that the pull is still under way.
    tc qdisc add dev lo root tbf rate 8mbit burst 128k latency 1s
    plyfs image import --tls-verify=false "docker://$HOST/big" big &
    local pull=$!
    has_begun() { [[ -d store/tmp && $(find store/tmp -size +100k) ]]; }
    eventually has_begun
    stop
    tc qdisc del dev lo root
    serve
    wait "$pull"
    same "$(listed big '.layers[]')" "$(digest_of big.tar)"
    contains "$(<registry.log)" 'HTTP/1.1" 206'
}
