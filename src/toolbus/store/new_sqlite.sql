-- Written by scripts/reference.py, from the migrations.
CREATE TABLE alembic_version ( version_num VARCHAR(32) NOT NULL, CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num) );

CREATE TABLE approvals ( id VARCHAR NOT NULL, call VARCHAR, caller VARCHAR NOT NULL, via JSON NOT NULL, tool VARCHAR NOT NULL, arguments BLOB, trace VARCHAR, state VARCHAR NOT NULL, created FLOAT NOT NULL, expires FLOAT NOT NULL, decided_by VARCHAR, reason VARCHAR, PRIMARY KEY (id), UNIQUE (call) );

CREATE TABLE audit ( id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, at BIGINT NOT NULL, caller VARCHAR NOT NULL, via VARCHAR, method VARCHAR NOT NULL, tool VARCHAR NOT NULL, trace VARCHAR NOT NULL, arguments VARCHAR NOT NULL, outcome VARCHAR NOT NULL, micros BIGINT, sent_to VARCHAR, replayed INTEGER, approved_by VARCHAR , count BIGINT DEFAULT '1' NOT NULL, peer VARCHAR);

CREATE TABLE audit_shares ( holder VARCHAR NOT NULL, held BIGINT NOT NULL, PRIMARY KEY (holder) );

CREATE TABLE causes ( trace VARCHAR NOT NULL, at BIGINT NOT NULL, account VARCHAR NOT NULL, sealed BLOB NOT NULL, PRIMARY KEY (trace, at) );

CREATE TABLE console_spent ( id VARCHAR NOT NULL, expires FLOAT NOT NULL, PRIMARY KEY (id) );

CREATE TABLE journals ( name VARCHAR NOT NULL, segment INTEGER NOT NULL, position BIGINT NOT NULL, begun BLOB NOT NULL, PRIMARY KEY (name) );

CREATE TABLE lessons ( caller VARCHAR NOT NULL, at FLOAT NOT NULL, lesson BLOB NOT NULL, PRIMARY KEY (caller, at) );

CREATE TABLE logins ( "key" VARCHAR NOT NULL, server VARCHAR NOT NULL, caller VARCHAR NOT NULL, sealed BLOB NOT NULL, expires FLOAT, PRIMARY KEY ("key") );

CREATE TABLE market_charges ( month VARCHAR NOT NULL, caller VARCHAR NOT NULL, publisher VARCHAR NOT NULL, listing VARCHAR NOT NULL, version VARCHAR NOT NULL, tool VARCHAR NOT NULL, price BIGINT NOT NULL, calls BIGINT NOT NULL, PRIMARY KEY (month, caller, publisher, listing, version, tool, price) );

CREATE TABLE market_holds ( id VARCHAR NOT NULL, month VARCHAR NOT NULL, caller VARCHAR NOT NULL, price BIGINT NOT NULL, PRIMARY KEY (id) );

CREATE TABLE market_listings ( id INTEGER NOT NULL, name VARCHAR NOT NULL, version VARCHAR NOT NULL, publisher VARCHAR NOT NULL, latest BOOLEAN NOT NULL, published BIGINT NOT NULL, updated BIGINT NOT NULL, document BLOB NOT NULL, checks BLOB NOT NULL, tools BLOB NOT NULL, PRIMARY KEY (id) );

CREATE TABLE market_publishers ( name VARCHAR NOT NULL, publisher VARCHAR NOT NULL, PRIMARY KEY (name) );

CREATE TABLE market_spending ( month VARCHAR NOT NULL, caller VARCHAR NOT NULL, amount BIGINT NOT NULL, PRIMARY KEY (month, caller) );

CREATE TABLE offers ( server VARCHAR NOT NULL, fingerprint VARCHAR NOT NULL, offer BLOB NOT NULL, PRIMARY KEY (server) );

CREATE TABLE paused_scripts ( id VARCHAR NOT NULL, account VARCHAR NOT NULL, size BIGINT NOT NULL, expires FLOAT NOT NULL, progress BLOB NOT NULL, snapshot BLOB, PRIMARY KEY (id) );

CREATE TABLE policy_marks ( name VARCHAR NOT NULL, value VARCHAR NOT NULL, PRIMARY KEY (name) );

CREATE TABLE quotas ( "key" VARCHAR NOT NULL, ends FLOAT NOT NULL, used BIGINT NOT NULL, PRIMARY KEY ("key") );

CREATE TABLE replies ( "key" VARCHAR NOT NULL, call VARCHAR NOT NULL, reply BLOB, at FLOAT NOT NULL, PRIMARY KEY ("key") );

CREATE TABLE reputations ( tool VARCHAR NOT NULL, calls INTEGER NOT NULL, failures FLOAT NOT NULL, seconds FLOAT NOT NULL, at FLOAT NOT NULL, PRIMARY KEY (tool) );

CREATE TABLE results ( handle VARCHAR NOT NULL, user VARCHAR NOT NULL, account VARCHAR NOT NULL, size BIGINT NOT NULL, expires FLOAT NOT NULL, page_size INTEGER NOT NULL, data BLOB NOT NULL, text BLOB, PRIMARY KEY (handle) );

CREATE TABLE run_records ( run VARCHAR NOT NULL, "key" VARCHAR NOT NULL, revision INTEGER NOT NULL, facts BLOB NOT NULL, body BLOB NOT NULL, PRIMARY KEY (run, "key") );

CREATE TABLE runs ( id VARCHAR NOT NULL, agent VARCHAR NOT NULL, caller VARCHAR NOT NULL, title VARCHAR NOT NULL, trace VARCHAR NOT NULL, state VARCHAR NOT NULL, attempt INTEGER NOT NULL, executor VARCHAR NOT NULL, started FLOAT NOT NULL, seen FLOAT NOT NULL, task BLOB NOT NULL, outcome BLOB, conversation VARCHAR, turn INTEGER DEFAULT '1' NOT NULL, PRIMARY KEY (id) );

CREATE TABLE shown_questions ( run VARCHAR NOT NULL, caller VARCHAR NOT NULL, questions BLOB NOT NULL, PRIMARY KEY (run, caller) );

CREATE TABLE sign_in_grants ( id VARCHAR NOT NULL, holder VARCHAR NOT NULL, client VARCHAR NOT NULL, token BLOB NOT NULL, identity JSON, generation INTEGER NOT NULL, rotated FLOAT NOT NULL, expires FLOAT NOT NULL, PRIMARY KEY (id) );

CREATE TABLE tasks ( id VARCHAR NOT NULL, caller VARCHAR NOT NULL, account VARCHAR NOT NULL, process VARCHAR, heartbeat FLOAT NOT NULL, size INTEGER NOT NULL, inbox BLOB, restart_params BLOB, state BLOB NOT NULL, PRIMARY KEY (id) );

CREATE TABLE tokens ( name VARCHAR NOT NULL, digest BLOB NOT NULL, roles JSON NOT NULL, created FLOAT NOT NULL, expires FLOAT, PRIMARY KEY (name) );

CREATE TABLE tool_changes ( id INTEGER NOT NULL, server VARCHAR NOT NULL, tool BLOB NOT NULL, at FLOAT NOT NULL, change BLOB NOT NULL, PRIMARY KEY (id) );

CREATE TABLE tool_lists ( server VARCHAR NOT NULL, digest VARCHAR NOT NULL, seen BLOB NOT NULL, accepted BLOB NOT NULL, waiting BLOB NOT NULL, PRIMARY KEY (server) );

CREATE TABLE usage ( day INTEGER NOT NULL, caller VARCHAR NOT NULL, tool VARCHAR NOT NULL, calls BIGINT NOT NULL, ok BIGINT NOT NULL, micros BIGINT NOT NULL, PRIMARY KEY (day, caller, tool) );

CREATE TRIGGER audit_added AFTER INSERT ON audit BEGIN INSERT INTO audit_shares (holder, held) VALUES (coalesce(new.peer, new.caller), 1) ON CONFLICT (holder) DO UPDATE SET held = held + 1; END;

CREATE TRIGGER audit_deleted AFTER DELETE ON audit BEGIN UPDATE audit_shares SET held = held - 1 WHERE holder = coalesce(old.peer, old.caller); END;

CREATE INDEX ix_approvals_created ON approvals (created);

CREATE INDEX ix_approvals_state ON approvals (state, expires);

CREATE INDEX ix_audit_at ON audit (at);

CREATE INDEX ix_audit_caller ON audit (caller, at);

CREATE INDEX ix_audit_caller_outcome ON audit (caller, outcome, at) WHERE outcome <> 'ok';

CREATE INDEX ix_audit_caller_tool ON audit (caller, tool, at);

CREATE INDEX ix_audit_outcome ON audit (outcome, at) WHERE outcome <> 'ok';

CREATE INDEX ix_audit_peer ON audit (peer, at) WHERE peer IS NOT NULL;

CREATE INDEX ix_audit_tool ON audit (tool, at);

CREATE INDEX ix_audit_tool_outcome ON audit (tool, outcome, at) WHERE outcome <> 'ok';

CREATE INDEX ix_audit_trace ON audit (trace);

CREATE INDEX ix_causes_account ON causes (account, at);

CREATE INDEX ix_causes_at ON causes (at);

CREATE INDEX ix_console_spent_expires ON console_spent (expires);

CREATE UNIQUE INDEX ix_market_listings_version ON market_listings (name, version);

CREATE INDEX ix_paused_scripts_account ON paused_scripts (account);

CREATE INDEX ix_paused_scripts_expires ON paused_scripts (expires);

CREATE INDEX ix_replies_at ON replies (at);

CREATE INDEX ix_results_account ON results (account, expires, size);

CREATE INDEX ix_results_expires ON results (expires);

CREATE INDEX ix_run_records_revision ON run_records (run, revision);

CREATE INDEX ix_runs_caller ON runs (caller, started);

CREATE UNIQUE INDEX ix_runs_conversation ON runs (conversation, turn);

CREATE INDEX ix_runs_started ON runs (started);

CREATE INDEX ix_runs_state ON runs (state);

CREATE INDEX ix_sign_in_grants_expires ON sign_in_grants (expires);

CREATE INDEX ix_sign_in_grants_holder ON sign_in_grants (holder);

CREATE INDEX ix_tasks_account ON tasks (account);

CREATE INDEX ix_tasks_heartbeat ON tasks (heartbeat);

CREATE INDEX ix_tasks_process ON tasks (process);

CREATE INDEX ix_tool_changes_server ON tool_changes (server);

INSERT INTO alembic_version VALUES ('v13');
