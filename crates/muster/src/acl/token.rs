//! `muster acl token`.

use clap::{Args, Subcommand};
use miette::{Result, ensure};
use muster_api::client::Client;
use muster_api::view::{AclLink, AclToken, CLIENT_TOKEN, Lifetime, MANAGEMENT_TOKEN};
use muster_model::time::Span;

use super::{by_name, names};
use crate::listing::{Format, Listing};
use crate::output::{Pairs, Table, row, say, units};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create a token. Its secret is shown only now
    Create {
        #[command(flatten)]
        terms: Terms,
        /// How long until it expires [default: never]
        #[arg(long, value_name = "DURATION")]
        ttl: Option<Span>,
        /// Mark it as valid in every region
        #[arg(long)]
        global: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Change a token. Policies and roles that are given replace those that it has
    Update {
        accessor: String,
        #[command(flatten)]
        terms: Terms,
        #[command(flatten)]
        format: Format,
    },
    /// List the tokens
    List(Listing),
    /// Show a token
    Info {
        accessor: String,
        #[command(flatten)]
        format: Format,
    },
    /// Show the token in use
    #[command(name = "self")]
    Own(Format),
    /// Delete a token, which stops working at once
    Delete { accessor: String },
}

#[derive(Args)]
pub(crate) struct Terms {
    /// Whose it is: the user that queues and the audit log know
    #[arg(long)]
    name: Option<String>,
    /// A management token may do everything [default: client]
    #[arg(long = "type", value_name = "TYPE", value_parser = [CLIENT_TOKEN, MANAGEMENT_TOKEN])]
    kind: Option<String>,
    /// A policy of the token; may be repeated
    #[arg(long)]
    policy: Vec<String>,
    /// A role of the token; may be repeated
    #[arg(long, value_name = "NAME")]
    role_name: Vec<String>,
    /// Likewise, by its id
    #[arg(long, value_name = "ID")]
    role_id: Vec<String>,
}

impl Terms {
    fn put_on(self, mut token: AclToken) -> AclToken {
        token.name = self.name.unwrap_or(token.name);
        token.kind = self.kind.unwrap_or(token.kind);
        let management = token.kind == MANAGEMENT_TOKEN;
        let by_id = self.role_id.into_iter().map(|id| AclLink {
            id,
            ..AclLink::default()
        });
        let roles: Vec<_> = by_name(self.role_name).chain(by_id).collect();
        if management || !self.policy.is_empty() {
            token.policies = self.policy;
        }
        if management || !roles.is_empty() {
            token.roles = roles;
        }
        token
    }
}

impl Command {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create {
                terms,
                ttl,
                global,
                format,
            } => {
                // The API takes 0 for "never".
                ensure!(ttl != Some(Span::ZERO), "-ttl must be longer than zero");
                let token = terms.put_on(AclToken {
                    kind: CLIENT_TOKEN.into(),
                    global,
                    expiration_ttl: Lifetime(ttl),
                    ..AclToken::default()
                });
                format.show(client.create_acl_token(&token), print).await
            }
            Self::Update {
                accessor,
                terms,
                format,
            } => {
                let token = terms.put_on(client.acl_token(&accessor).await?);
                format
                    .show(client.update_acl_token(&token.accessor_id, &token), print)
                    .await
            }
            Self::List(listing) => listing.show(client.acl_tokens(), print_all).await,
            Self::Info { accessor, format } => {
                format.show(client.acl_token(&accessor), print).await
            }
            Self::Own(format) => format.show(client.acl_token("self"), print).await,
            Self::Delete { accessor } => {
                client.delete_acl_token(&accessor).await?;
                say!("Token {accessor} successfully deleted");
                Ok(())
            }
        }
    }
}

fn print_all(tokens: Vec<AclToken>) {
    let rows = tokens.iter().map(|it| {
        let expired = it.expiration_time.0.is_some_and(|at| at <= units::now());
        row![it.name, it.kind, it.global, it.accessor_id, expired]
    });
    Table::new("Name|Type|Global|Accessor ID|Expired", rows).print_or("No tokens found");
}

pub(super) fn print(token: AclToken) {
    let expiry = token.expiration_time.0.map(units::date);
    let unless_management = |text| match token.kind.as_str() {
        MANAGEMENT_TOKEN => "n/a".to_owned(),
        _ => text,
    };
    Pairs::default()
        .with("Accessor ID", &token.accessor_id)
        .optional("Secret ID", Some(&token.secret_id))
        .with("Name", &token.name)
        .with("Type", &token.kind)
        .with("Global", token.global)
        .with("Create Time", units::date(token.create_time))
        .with("Expiry Time", expiry.unwrap_or_default())
        .with("Create Index", token.create_index)
        .with("Modify Index", token.modify_index)
        .with(
            "Policies",
            unless_management(format!("[{}]", token.policies.join(" "))),
        )
        .with("Roles", unless_management(names(&token.roles)))
        .print();
}
