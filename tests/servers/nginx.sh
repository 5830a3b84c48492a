# Starts nginx on $PORT with two workers, and returns once it answers.
start() {
    mkdir site
    echo hello >site/index.html
    seq 500000 >site/large
    cat >nginx.conf <<END
daemon off;
pid nginx.pid;
worker_processes 2;
events { worker_connections 256; }
http {
    access_log off;
    sendfile on;
    tcp_nopush on;
    $(printf '%s_temp_path temp;\n' client_body fastcgi proxy scgi uwsgi)
    server { listen unix:/tmp/nginx.sock; return 200 "behind the proxy\n"; }
    server {
        listen $PORT;
        listen [::]:$PORT;
        root site;
        location /proxied { proxy_pass http://unix:/tmp/nginx.sock; }
    }
}
END
    nginx -p "$PWD" -c nginx.conf -e error.log &
    until curl -sf -o /dev/null "127.0.0.1:$PORT"; do kill -0 $!; sleep 0.05; done
}

clients() {
    curl -sSf "[::1]:$PORT" "localhost:$PORT/proxied"
    curl -sSf "127.0.0.1:$PORT/large" | cmp - site/large
    curl -sSf --no-progress-meter --parallel "127.0.0.1:$PORT/?[1-200]" | grep -c hello
    echo again >site/other.html
    sed -i 's/root site;/root site; index other.html;/' nginx.conf
    kill -HUP $!
    until curl -s "127.0.0.1:$PORT" | grep again; do kill -0 $!; sleep 0.05; done
    kill -QUIT $!
    wait $!
    sed '/\[notice\]/d' error.log
}
