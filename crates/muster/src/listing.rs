//! The flags that every reading command shares: `-json` and `-t`, and for lists a filter and pages.

use clap::Args;
use miette::{IntoDiagnostic, Result, WrapErr};
use muster_api::client::Call;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::output;

#[derive(Args, Clone, Default)]
pub(crate) struct Format {
    /// Print the API's JSON instead of text
    #[arg(long)]
    json: bool,
    /// Print the API's JSON through a Go template, such as '{{range .}}{{println .ID}}{{end}}'
    #[arg(short = 't', value_name = "TEMPLATE", conflicts_with = "json")]
    template: Option<String>,
}

impl Format {
    pub(crate) fn through(template: Option<String>) -> Self {
        Self {
            json: false,
            template,
        }
    }

    /// Whether a program will read the output.
    pub(crate) fn is_data(&self) -> bool {
        self.json || self.template.is_some()
    }

    pub(crate) fn print(&self, data: &impl Serialize) -> Result<()> {
        let Some(template) = &self.template else {
            return output::json(data);
        };
        let text = gotmpl::to_value(data).and_then(|data| gotmpl::execute(template, &data));
        let text = text
            .into_diagnostic()
            .wrap_err("cannot apply the template")?;
        output::write(format!("{text}\n").as_bytes());
        Ok(())
    }

    /// Prints the answer as data, or has `as_text` print it.
    pub(crate) async fn show<T: DeserializeOwned>(
        &self,
        call: Call<T>,
        as_text: impl FnOnce(T),
    ) -> Result<()> {
        if self.is_data() {
            return self.print(&call.raw().await?);
        }
        as_text(call.reply().await?.value);
        Ok(())
    }
}

#[derive(Args, Default)]
pub(crate) struct Listing {
    #[command(flatten)]
    pub format: Format,
    /// List only what matches, as in 'Status == "running"'
    #[arg(long, value_name = "EXPRESSION")]
    filter: Option<String>,
    /// List at most this many
    #[arg(long, value_name = "COUNT")]
    per_page: Option<u32>,
    /// Go on from where an earlier page ended
    #[arg(long, value_name = "TOKEN")]
    page_token: Option<String>,
}

impl Listing {
    pub(crate) async fn show<T: DeserializeOwned>(
        &self,
        call: Call<T>,
        as_text: impl FnOnce(T),
    ) -> Result<()> {
        self.show_with_more(call, async |page| as_text(page)).await
    }

    /// For text that takes further requests.
    pub(crate) async fn show_with_more<T: DeserializeOwned>(
        &self,
        call: Call<T>,
        as_text: impl AsyncFnOnce(T),
    ) -> Result<()> {
        if self.format.is_data() {
            return self
                .page(call.raw(), async |data| self.format.print(&data))
                .await;
        }
        let print = async |page| {
            as_text(page).await;
            Ok(())
        };
        self.page(call, print).await
    }

    /// Has `print` print the page that the flags ask for, and then says how to get the next.
    pub(crate) async fn page<T: DeserializeOwned>(
        &self,
        call: Call<T>,
        print: impl AsyncFnOnce(T) -> Result<()>,
    ) -> Result<()> {
        let call = call
            .optional("filter", self.filter.as_ref())
            .optional("per_page", self.per_page)
            .optional("next_token", self.page_token.as_ref());
        let reply = call.reply().await?;
        print(reply.value).await?;
        if let Some(token) = reply.next_token {
            let hint = format!("\nThere is more. For the next page add: -page-token {token}\n");
            output::write_to_stderr(output::printable(&hint).as_bytes());
        }
        Ok(())
    }
}

impl From<Format> for Listing {
    fn from(format: Format) -> Self {
        Self {
            format,
            ..Self::default()
        }
    }
}
