//! `cluster token`, and the text that carries a join token to a new node.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use clap::Subcommand;
use miette::{Result, ensure};
use muster_api::client::Client;
use muster_api::view::{JoinToken, JoinTokenRequest};
use muster_model::time::Span;

use crate::listing::Format;
use crate::output::units::{counted, date, parse_span};
use crate::output::{Table, row, say};
use crate::tables::or_dash;

const PREFIX: &str = "muster-join-1";

/// All that a node needs to join.
pub(super) struct Invitation {
    pub(super) secret: String,
    /// The id of the authority that the server has to prove itself by.
    pub(super) authority: String,
    pub(super) region: String,
    pub(super) address: String,
}

impl fmt::Display for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [region, address] =
            [&self.region, &self.address].map(|text| BASE64_URL_SAFE_NO_PAD.encode(text));
        write!(
            f,
            "{PREFIX}.{region}.{address}.{}.{}",
            self.authority, self.secret
        )
    }
}

impl FromStr for Invitation {
    type Err = miette::Report;

    fn from_str(text: &str) -> Result<Self> {
        let decode = |part| String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(part).ok()?).ok();
        let read = || match text.trim().split('.').collect::<Vec<_>>()[..] {
            [PREFIX, region, address, authority, secret]
                if (authority.len(), secret.len()) == (64, 32) =>
            {
                Some(Self {
                    secret: secret.into(),
                    authority: authority.into(),
                    region: decode(region)?,
                    address: decode(address)?,
                })
            }
            _ => None,
        };
        read().ok_or_else(|| {
            miette::miette!(
                "that is not a whole join token, as `muster cluster token create` prints it"
            )
        })
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Make a join token, and print it
    #[command(after_help = "Example:\n  muster cluster token create -pool gpu -uses 20 -ttl 2h")]
    Create {
        /// How long it is good for
        #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = parse_span)]
        ttl: Span,
        /// How many nodes may join with it
        #[arg(long, default_value_t = 1, value_name = "N")]
        uses: u32,
        /// The only pool that those nodes may enter
        #[arg(long, default_value = "default")]
        pool: String,
        /// Admit only the node of this name, even if it is registered or has been revoked
        #[arg(long, value_name = "NAME")]
        name: Option<String>,
    },
    /// List the tokens that can still be used
    List(Format),
    /// Delete a token. Nodes that have joined with it stay
    Delete { id: String },
}

impl Command {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create {
                ttl,
                uses,
                pool,
                name,
            } => {
                let address = client.address().to_owned();
                ensure!(
                    address.starts_with("https://"),
                    "a join token needs a server's https:// address, not {address}"
                );
                let request = JoinTokenRequest {
                    ttl,
                    uses,
                    pool,
                    node: name.unwrap_or_default(),
                };
                let JoinToken {
                    id,
                    secret,
                    authority,
                    region,
                    expiry,
                    pool,
                    ..
                } = client.create_join_token(&request).await?;
                say!(
                    "{}",
                    Invitation {
                        secret,
                        authority,
                        region,
                        address
                    }
                );
                let nodes = counted(uses as usize, "node");
                eprintln!(
                    "Token {id} lets {nodes} into the pool {pool} until {}. On each:\n  muster cluster join TOKEN",
                    date(expiry)
                );
            }
            Self::List(format) => format.show(client.join_tokens(), print).await?,
            Self::Delete { id } => {
                client.delete_join_token(&id).await?;
                say!("Deleted the join token {id}");
            }
        }
        Ok(())
    }
}

fn print(tokens: Vec<JoinToken>) {
    let rows = tokens.iter().map(|token| {
        row![
            token.id,
            token.pool,
            or_dash(&token.node),
            token.uses_left,
            date(token.expiry)
        ]
    });
    Table::new("ID|Pool|Node|Uses Left|Expires", rows).print_or("No join tokens");
}
