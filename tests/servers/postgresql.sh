PATH=$(printf '%s\n' /usr/lib/postgresql/*/bin | tail -1):$PATH
export PGHOST=127.0.0.1 PGPORT=$PORT PGUSER=tester PGDATABASE=postgres

# Starts a new PostgreSQL cluster on $PORT, and returns once it answers.
start() {
    initdb --no-sync --auth=trust --username="$PGUSER" --pgdata=data >/dev/null
    pg_ctl start --silent --pgdata=data --log=log --options='-k /tmp' || { cat log >&2; false; }
}

clients() {
    pgbench --initialize --quiet 2>log.bench || { cat log.bench >&2; false; }
    pgbench --client=4 --transactions=25 2>&1 | grep 'actually processed'
    # Parallel workers share memory that the server makes as it goes.
    psql -Atq -h /tmp -c 'set parallel_setup_cost = 0' -c 'select count(*) from pgbench_accounts'
    # After a crash, the server asks who is still attached to its old System V segment.
    pg_ctl restart --silent --pgdata=data --log=log --mode=immediate
    psql -At -c 'select count(*) from pgbench_history'
    pg_ctl stop --silent --pgdata=data
}
